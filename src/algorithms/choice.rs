//! The planner, which picks the algorithm for a call. It uses only facts that are the same on every rank,
//! so all ranks pick the same algorithm.

use super::bruck::bruck;
use super::combine::{self, Owners, combine};
use super::compressed::compressed;
use super::direct::{self, direct};
use super::halving_doubling::halving_doubling;
use super::layout::Tuning;
use super::out_of_place::out_of_place;
use super::pairwise::pairwise;
use super::parts::Parts;
use super::recursive_doubling::recursive_doubling;
use super::ring::{Laps, ring};
use super::ring_reduce_scatter::ring_reduce_scatter;
use super::scan::scan;
use super::scatter_gather::scatter_gather;
use super::sequence::{Boxed, after, once, sequence};
use super::star;
use super::step::{Area, Round, Span};
use super::team::Team;
use super::tree_broadcast::tree_broadcast;
use super::tree_merge::tree_merge;
use super::tree_reduce::{Others, tree_reduce};
use super::two_level::{Levels, two_level};
use crate::call::{Buffers, crossed};
use crate::compress::Compression;
use crate::config::Algorithm as Forced;
use crate::protocol::collective::Kind;
use crate::protocol::control::Hosts;
use crate::protocol::signature::Signature;
use crate::reduce::{ElementType, Op};

/// An algorithm, with its name for traces.
pub(crate) struct Plan {
    pub name: &'static str,
    pub algorithm: Boxed,
    /// Whether this rank only writes its output, with bytes from its own host.
    pub only_writes: bool,
    /// The first contents of the workspace's [`sizes`](super::Workspace::sizes).
    pub sizes: Vec<u64>,
}

impl Plan {
    fn new(name: &'static str, algorithm: Boxed) -> Self {
        Self { name, algorithm, only_writes: false, sizes: Vec::new() }
    }

    fn with_sizes(name: &'static str, sizes: Vec<u64>, algorithm: Boxed) -> Self {
        Self { sizes, ..Self::new(name, algorithm) }
    }
}

/// Makes the algorithms of one rank of one group.
pub(crate) struct Planner {
    rules: Rules,
    team: Team,
    /// The levels for small buffers and the levels for large buffers, if any all-reduce takes two
    /// levels.
    levels: Option<(Levels, Levels)>,
    /// Whether uncompressed all-reduces take two levels.
    two_levels: bool,
    host_count: usize,
}

/// The part of a planner that later phases of a call take with them.
#[derive(Clone, Copy)]
struct Rules {
    tuning: Tuning,
    forced: Forced,
    reproducible: bool,
}

impl Planner {
    pub fn new(
        rank: usize,
        hosts: &Hosts,
        tuning: Tuning,
        forced: Forced,
        reproducible: bool,
    ) -> Self {
        let hosts_are_shared = (2..hosts.size()).contains(&hosts.count());
        let two_levels = match forced {
            Forced::TwoLevel => true,
            Forced::RecursiveDoubling | Forced::HalvingDoubling | Forced::Ring => false,
            _ => !reproducible && hosts_are_shared,
        };
        Self {
            rules: Rules { tuning, forced, reproducible },
            team: Team::everyone(rank, hosts.size()),
            two_levels,
            host_count: hosts.count(),
            levels: (two_levels || hosts_are_shared)
                .then(|| (Levels::new(rank, hosts, 1), Levels::new(rank, hosts, hosts.smallest()))),
        }
    }

    #[inline]
    pub fn plan(&self, signature: &Signature, buffers: &Buffers) -> Plan {
        let mut plan = self.choose(signature, buffers);
        if buffers.is_out_of_place(signature) {
            plan.algorithm = out_of_place(plan.algorithm, buffers.input.len());
        }
        crossed(format_args!("{} by {}", signature.kind, plan.name), true);
        plan
    }

    #[inline]
    fn choose(&self, signature: &Signature, buffers: &Buffers) -> Plan {
        let (rules, team) = (self.rules, self.team.clone());
        let (root, unit) = (signature.root as usize, signature.element.size());
        let input = Span::of(Area::Input, buffers.input.len());
        let output = Span::of(Area::Output, buffers.output.len());
        match signature.kind {
            Kind::AllReduce | Kind::Newcomers => match signature.compression {
                // Within a host, coding would cost more time than it saves.
                Some(compression) if self.host_count > 1 => self.compressed(output, compression),
                _ => self.all_reduce(signature, output),
            },
            Kind::Barrier | Kind::Admit => Plan::new("recursive_doubling", self.barrier()),
            Kind::Broadcast => rules.broadcast(team.rooted_at(root), output),
            Kind::Reduce => {
                let (team, block) = (team.rooted_at(root), rules.tuning.pace.block);
                let is_one_hop = rules.suits_one_hop(&team, output) && rules.has_free_order();
                let in_one_hop =
                    signature.op.filter(|_| is_one_hop).map(|op| (signature.element, op));
                let Some(how) = self.rounds_once_on_host(signature).or(in_one_hop) else {
                    let tree = tree_reduce(team, output, block, Others::Preserved);
                    return Plan::new("tree", tree);
                };
                let owners =
                    Owners::First { count: 1, parts: Parts::even(output, 1, unit), result: None };
                Plan::new("combine", combine(team, owners, how, block))
            }
            Kind::ReduceScatter => match self.rounds_once_on_host(signature) {
                Some(how) => rules.combining_reduce_scatter(team, input, how),
                None => rules.reduce_scatter(team, input, unit),
            },
            Kind::AllGather | Kind::Split | Kind::Duplicate => {
                let whole = Span::of(Area::Output, input.len * team.size);
                rules.all_gather(input, Parts::even(whole, team.size, unit), team)
            }
            Kind::AllGatherV | Kind::AllGatherValue => {
                let sizes = bruck(team.clone(), size_parts(0, team.size));
                Plan::with_sizes(
                    "sizes_then_parts",
                    vec![input.len as u64; team.size],
                    after(sizes, move |round| {
                        let parts = Parts::listed(Area::Output, round.sizes);
                        Some(rules.all_gather(input, parts, team).algorithm)
                    }),
                )
            }
            Kind::Gather => Plan::new(
                "star",
                once(move |round| {
                    let whole = Span::of(Area::Output, input.len * team.size);
                    star::gather(round, &team, root, input, &Parts::even(whole, team.size, unit));
                    None
                }),
            ),
            Kind::GatherV | Kind::GatherValue => {
                let sizes = vec![input.len as u64; team.size];
                Plan::with_sizes("star", sizes, star::gather_v(team, root, input))
            }
            Kind::ScatterV | Kind::ScatterValue => {
                let mut sizes = buffers.part_bytes.clone();
                sizes.resize(team.size, 0);
                Plan::with_sizes("star", sizes, star::scatter_v(team, root))
            }
            kind @ (Kind::Scan | Kind::ExclusiveScan) => {
                let block = rules.tuning.pace.stripe();
                Plan::new("doubling", scan(team, output, block, kind == Kind::ExclusiveScan))
            }
            Kind::Scatter => Plan::with_sizes(
                "star",
                vec![input.len as u64],
                after(rules.share_size(&team, root), move |round| {
                    let input = Span::of(Area::Input, round.sizes[0] as usize);
                    star::scatter(round, &team, root, &Parts::even(input, team.size, unit));
                    None
                }),
            ),
            Kind::AllToAll => {
                let exchange = once(move |round| {
                    let parts = |area| Parts::even(Span::of(area, input.len), team.size, unit);
                    let (outgoing, incoming) = (parts(Area::Input), parts(Area::Output));
                    Some(all_to_all(round, team, outgoing, incoming))
                });
                Plan {
                    only_writes: rules.tuning.all_pairs_max > 0,
                    ..Plan::new("pairwise", exchange)
                }
            }
            Kind::AllToAllV => {
                let n = team.size;
                let sizes = pairwise(team.clone(), size_parts(0, n), size_parts(n, n));
                Plan::with_sizes(
                    "pairwise",
                    // The peers overwrite the second half, except for the entry of our own part.
                    buffers.part_bytes.repeat(2),
                    after(sizes, move |round| {
                        let outgoing = Parts::listed(Area::Input, &round.sizes[..n]);
                        let incoming = Parts::listed(Area::Output, &round.sizes[n..]);
                        Some(all_to_all(round, team, outgoing, incoming))
                    }),
                )
            }
            Kind::BroadcastValue => {
                let sizes = vec![output.len as u64];
                Plan::with_sizes("size_then_value", sizes, rules.broadcast_value(team, root))
            }
            Kind::AllReduceValue => {
                let merge = tree_merge(team.clone());
                let algorithm = sequence([merge, rules.broadcast_value(team, 0)]);
                Plan::with_sizes("tree_merge", vec![output.len as u64, 0], algorithm)
            }
        }
    }

    /// The same plan, begun only once every rank has reached it.
    pub fn after_barrier(&self, plan: Plan) -> Plan {
        Plan { algorithm: after(self.barrier(), |_| Some(plan.algorithm)), ..plan }
    }

    /// A barrier. It receives its empty frames into the sizes and not the output, because a call that
    /// begins with a barrier may have a read-only output, as a broadcast's root does.
    fn barrier(&self) -> Boxed {
        recursive_doubling(self.team.clone(), Span::sizes(0, 0))
    }

    /// The type and operator of a sum of 16-bit floats, if the ranks of a host are to add it up in `f32`.
    fn rounds_once(&self, signature: &Signature) -> Option<(ElementType, Op)> {
        let op = signature.op.filter(|op| matches!(op, Op::Sum | Op::Average))?;
        (signature.element.is_half() && self.rules.has_free_order())
            .then_some((signature.element, op))
    }

    /// As `rounds_once`, but only if the whole group is on one host and its size suits `combine`.
    fn rounds_once_on_host(&self, signature: &Signature) -> Option<(ElementType, Op)> {
        let suits = self.host_count == 1 && combine::SUITED.contains(&self.team.size);
        self.rounds_once(signature).filter(|_| suits)
    }

    /// An all-reduce in which every rank exchanges with every other, if that suits.
    fn all_pairs(&self, signature: &Signature, span: Span) -> Option<Plan> {
        let tuning @ Tuning { pace, all_pairs_max, doubling_max, .. } = self.rules.tuning;
        let (team, unit) = (self.team.clone(), signature.element.size());
        let is_few = (3..=all_pairs_max).contains(&team.size) && self.rules.has_free_order();
        let how = (signature.element, signature.op.expect("a reduction has an operator"));
        let rounds_once = self.rounds_once_on_host(signature).is_some();
        let may_double = team.size.is_power_of_two() && span.len <= doubling_max && !rounds_once;
        let one_hop_max =
            if may_double { tuning.one_hop_max_over_doubling } else { tuning.one_hop_max };
        let owners = if is_few && span.len * (team.size - 1) <= one_hop_max {
            Owners::All(span)
        } else if rounds_once {
            Owners::Sharing(Parts::even(span, team.size, unit))
        } else if is_few && team.size <= direct::MAX_ON_HOST && !may_double {
            let windows = span.windows(team.size * pace.block);
            let each = move |window| direct(team.clone(), team.size, window, unit);
            return Some(Plan::new("direct", sequence(windows.map(each))));
        } else {
            return None;
        };
        Some(Plan::new("combine", combine(team, owners, how, pace.block)))
    }

    fn all_reduce(&self, signature: &Signature, span: Span) -> Plan {
        let (rules, unit) = (self.rules, signature.element.size());
        let Some((small, large)) = self.levels.as_ref().filter(|_| self.two_levels) else {
            let flat = || rules.flat_all_reduce(self.team.clone(), span, unit);
            return self.all_pairs(signature, span).unwrap_or_else(flat);
        };
        let levels = if span.len <= rules.tuning.doubling_max { small } else { large };
        let across = move |team, part| rules.flat_all_reduce(team, part, unit).algorithm;
        let Tuning { pace, all_reduce_pace, .. } = rules.tuning;
        let windows = span.windows(levels.window(all_reduce_pace));
        let rounds_once = self.rounds_once(signature);
        Plan::new("two_level", two_level(levels.clone(), windows, unit, pace, rounds_once, across))
    }

    fn compressed(&self, span: Span, compression: Compression) -> Plan {
        let pace = self.rules.tuning.pace;
        let across = move |team, part| compressed(team, part, compression, pace);
        let Some((_, levels)) = &self.levels else {
            return Plan::new("compressed", across(self.team.clone(), span));
        };
        // The buffer is a single window, since each further window would wait for its last sums to cross
        // the slow link.
        let algorithm =
            two_level(levels.clone(), [span].into_iter(), size_of::<f32>(), pace, None, across);
        Plan::new("two_level_compressed", algorithm)
    }
}

impl Rules {
    /// Whether no setting fixes the order of a sum.
    fn has_free_order(self) -> bool {
        use Forced::*;
        !self.reproducible
            && !matches!(self.forced, RecursiveDoubling | HalvingDoubling | Ring | TwoLevel)
    }

    /// Whether the root of a call on `span` is to exchange with every other rank itself, and not by a tree.
    fn suits_one_hop(self, team: &Team, span: Span) -> bool {
        let Tuning { all_pairs_max, one_hop_max_over_doubling, .. } = self.tuning;
        (4..=all_pairs_max).contains(&team.size)
            && span.len * (team.size - 1) <= one_hop_max_over_doubling
    }

    #[inline]
    fn flat_all_reduce(self, team: Team, span: Span, unit: usize) -> Plan {
        let Tuning { all_reduce_pace: pace, doubling_max, direct_part_max, ring_part_min, .. } =
            self.tuning;
        let doubling_max =
            if team.size == 2 { self.tuning.pair_doubling_max } else { doubling_max };
        let row_size = || {
            let suits = team.size > 2 && span.len <= direct_part_max * team.size;
            direct::row_size(team.size).filter(|_| suits && !self.reproducible)
        };
        let choice = match self.forced {
            _ if team.size == 1 => Forced::RecursiveDoubling,
            Forced::RecursiveDoubling | Forced::HalvingDoubling | Forced::Ring => self.forced,
            _ if span.len <= doubling_max => Forced::RecursiveDoubling,
            _ if let Some(row_size) = row_size() => {
                return Plan::new("direct", direct(team, row_size, span, unit));
            }
            // Halving and doubling sends as few bytes as the ring, in fewer rounds.
            _ if team.size > 2 && team.size.is_power_of_two() => Forced::HalvingDoubling,
            _ if self.reproducible || span.len / team.size < ring_part_min => {
                Forced::HalvingDoubling
            }
            _ => Forced::Ring,
        };
        match choice {
            Forced::Ring => {
                let parts = Parts::even(span, team.size, unit);
                Plan::new("ring", ring(team, parts, pace, Laps::Both))
            }
            Forced::HalvingDoubling => {
                let windows = span.windows(team.size * pace.stripe());
                let each = move |window| halving_doubling(team.clone(), window, unit);
                Plan::new("halving_doubling", sequence(windows.map(each)))
            }
            _ => Plan::new("recursive_doubling", recursive_doubling(team, span)),
        }
    }

    fn combining_reduce_scatter(self, team: Team, input: Span, how: (ElementType, Op)) -> Plan {
        let parts = Parts::even(input, team.size, how.0.size());
        let result = Span::of(Area::Output, parts.part(team.me).len);
        let owners = Owners::First { count: team.size, parts, result: Some(result) };
        let algorithm = once(move |round| {
            round.resize(Area::Output, result.len);
            Some(combine(team, owners, how, self.tuning.pace.block))
        });
        Plan::new("combine", algorithm)
    }

    fn reduce_scatter(self, team: Team, input: Span, unit: usize) -> Plan {
        let parts = Parts::even(input, team.size, unit);
        let Tuning { pace, all_pairs_max, one_hop_max, .. } = self.tuning;
        let is_few = (3..=all_pairs_max).contains(&team.size) && !self.reproducible;
        if is_few && (team.size <= direct::MAX_ON_HOST || input.len <= one_hop_max) {
            return Plan::new("direct", direct::reduce_scatter(team, parts, pace.block));
        }
        if team.size > 1 && !self.reproducible {
            return Plan::new("ring", ring_reduce_scatter(team, parts, pace));
        }
        // A ring's order of addition depends on whose part an element is in, and so on the length.
        // Instead, all-reduce a copy of each window and keep our share of it.
        let ours = parts.part(team.me);
        let window_len = team.size * self.tuning.pace.stripe();
        let windows = input.windows(window_len).flat_map(move |window| {
            let sum = Span::of(Area::Scratch, window.len);
            let load = once(move |round| {
                round.copy(window, sum);
                None
            });
            let keep = once(move |round| {
                let share = window.intersection(ours);
                let within =
                    |whole: Span, area| Span { area, start: share.start - whole.start, ..share };
                round.copy(within(window, Area::Scratch), within(ours, Area::Output));
                None
            });
            [load, self.flat_all_reduce(team.clone(), sum, unit).algorithm, keep]
        });
        Plan::new(
            "all_reduce_and_keep",
            once(move |round| {
                round.resize(Area::Output, ours.len);
                round.resize(Area::Scratch, window_len.min(input.len));
                Some(sequence(windows))
            }),
        )
    }

    /// Member 0 is the root.
    fn broadcast(self, team: Team, span: Span) -> Plan {
        let Tuning { pace, scatter_part_min, .. } = self.tuning;
        let scatters = match self.forced {
            Forced::ScatterGather => team.size > 1,
            Forced::Tree => false,
            // Up to 4 ranks, the root of a tree sends no more than 2B either.
            _ => team.size > 4 && span.len / team.size >= scatter_part_min,
        };
        if scatters {
            Plan::new("scatter_gather", scatter_gather(team, span, pace))
        } else if self.forced != Forced::Tree && self.suits_one_hop(&team, span) {
            Plan::new("direct", direct::broadcast(team, span))
        } else {
            let only_writes = self.tuning.all_pairs_max > 0 && team.children().next().is_none();
            let tree = tree_broadcast(team, span, pace.block);
            Plan { only_writes, ..Plan::new("tree", tree) }
        }
    }

    /// Broadcasts the root's first size.
    fn share_size(self, team: &Team, root: usize) -> Boxed {
        let team = team.clone().rooted_at(root);
        tree_broadcast(team, Span::sizes(0, 1), self.tuning.pace.block)
    }

    fn broadcast_value(self, team: Team, root: usize) -> Boxed {
        after(self.share_size(&team, root), move |round| {
            let value = Span::of(Area::Output, round.sizes[0] as usize);
            round.resize(Area::Output, value.len);
            Some(self.broadcast(team.rooted_at(root), value).algorithm)
        })
    }

    fn all_gather(self, input: Span, parts: Parts, team: Team) -> Plan {
        let Tuning { pace, all_pairs_max, ring_part_min, .. } = self.tuning;
        let is_within_host = team.size <= all_pairs_max;
        // On three ranks, Bruck's algorithm would send the same frames, but in two rounds.
        let saves_a_round = team.size == 3 && parts.whole().len / team.size < ring_part_min;
        if (is_within_host || saves_a_round) && !matches!(self.forced, Forced::Ring | Forced::Bruck)
        {
            let algorithm = once(move |round| {
                round.resize(Area::Output, parts.whole().len);
                Some(direct::all_gather(team, input, parts, pace.block))
            });
            return Plan { only_writes: is_within_host, ..Plan::new("direct", algorithm) };
        }
        let rings = match self.forced {
            _ if team.size == 1 => false,
            Forced::Ring => true,
            Forced::Bruck => false,
            _ => parts.whole().len / team.size >= ring_part_min,
        };
        Plan::new(
            if rings { "ring" } else { "bruck" },
            once(move |round| {
                round.resize(Area::Output, parts.whole().len);
                if rings {
                    return Some(ring(team, parts, pace, Laps::GatherFrom(input)));
                }
                round.copy(input, parts.part(team.me));
                Some(bruck(team, parts))
            }),
        )
    }
}

/// `count` entries of the sizes from `first`, as one part for each member.
fn size_parts(first: usize, count: usize) -> Parts {
    Parts::even(Span::sizes(first, count), count, size_of::<u64>())
}

fn all_to_all(round: &mut Round<'_>, team: Team, outgoing: Parts, incoming: Parts) -> Boxed {
    round.resize(Area::Output, incoming.whole().len);
    round.copy(outgoing.part(team.me), incoming.part(team.me));
    pairwise(team, outgoing, incoming)
}
