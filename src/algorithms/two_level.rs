//! All-reduce for several ranks on each of several hosts.
//!
//! The first k ranks of each host are its *carriers*, where k is at most the size of the smallest
//! host. Window by window:
//!
//! 1. the host's other ranks reduce into the carriers;
//! 2. the carriers reduce-scatter, so that each holds 1/k of the host's sum;
//! 3. each carrier all-reduces its part with its counterparts on the other hosts;
//! 4. the carriers all-gather, and broadcast to the other ranks.
//!
//! Only step 3 leaves the host, and it sends as many bytes as if each host had a single rank.

use super::combine::{self, Owners, combine};
use super::layout::Pace;
use super::parts::Parts;
use super::ring::{Laps, ring};
use super::sequence::{Boxed, sequence};
use super::step::Span;
use super::team::Team;
use super::tree_broadcast::tree_broadcast;
use super::tree_reduce::{Others, tree_reduce};
use crate::protocol::control::Hosts;
use crate::reduce::{ElementType, Op};

/// This rank's teams, for a given number of carriers on each host.
#[derive(Clone)]
pub(super) struct Levels {
    host: Team,
    carriers: usize,
    /// A carrier, and the ranks that reduce into it.
    crew: Team,
    carrier: Option<Carrier>,
    /// The number of ranks that carry a part of each window, on all hosts together.
    all_carriers: usize,
}

#[derive(Clone)]
struct Carrier {
    on_host: Team,
    across_hosts: Team,
}

impl Levels {
    pub fn new(me: usize, hosts: &Hosts, carriers: usize) -> Self {
        let ranks = hosts.beside(me).expect("every rank is on a host");
        let host = Team::of_runs(ranks.clone(), me).expect("it is our host");
        let crew = ranks.iter().skip(host.me % carriers).step_by(carriers);
        let on_host = Team::of(ranks.iter().take(carriers), me);
        let across_hosts = Team::of_runs(hosts.across(host.me % carriers), me);
        Self {
            host,
            carriers,
            crew: Team::of(crew, me).expect("the crew steps through our index"),
            carrier: on_host
                .zip(across_hosts)
                .map(|(on_host, across_hosts)| Carrier { on_host, across_hosts }),
            all_carriers: carriers * hosts.count(),
        }
    }

    /// The bytes of a window that keeps every carrier's link busy.
    pub fn window(&self, pace: Pace) -> usize {
        self.all_carriers * pace.stripe()
    }
}

/// `across` makes the all-reduce of step 3. With `rounds_once`, the carriers [combine](super::combine)
/// their host's operands in that way, in place of steps 1 and 2.
pub(super) fn two_level(
    levels: Levels,
    windows: impl Iterator<Item = Span> + Send + 'static,
    unit: usize,
    pace: Pace,
    rounds_once: Option<(ElementType, Op)>,
    across: impl Fn(Team, Span) -> Boxed + Send + 'static,
) -> Boxed {
    let rounds_once = rounds_once.filter(|_| combine::SUITED.contains(&levels.host.size));
    sequence(windows.flat_map(move |window| {
        let crew = || levels.crew.clone();
        let parts = Parts::even(window, levels.carriers, unit);
        let mut stages = vec![match rounds_once {
            Some(how) => {
                let owners =
                    Owners::First { count: levels.carriers, parts: parts.clone(), result: None };
                combine(levels.host.clone(), owners, how, pace.block)
            }
            None => tree_reduce(crew(), window, pace.block, Others::Overwritten),
        }];
        if let Some(Carrier { on_host, across_hosts }) = &levels.carrier {
            let lap =
                |laps| (on_host.size > 1).then(|| ring(on_host.clone(), parts.clone(), pace, laps));
            stages.extend(lap(Laps::Reduce).filter(|_| rounds_once.is_none()));
            stages.push(across(across_hosts.clone(), parts.part(on_host.me)));
            stages.extend(lap(Laps::Gather));
        }
        stages.push(tree_broadcast(crew(), window, pace.block));
        stages
    }))
}
