//! Block sizes, and the sizes at which the planner changes algorithm, for shared memory, loopback and a
//! network. Every rank derives them from the same list of hosts, so all ranks make the same choices.

use std::ops::Range;

use super::step::Span;

const KIB: usize = 1024;

/// The slowest kind of link between any two ranks of a group.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Medium {
    Memory,
    Loopback,
    Network,
}

/// How a large buffer is cut up.
#[derive(Clone, Copy, Debug)]
pub(super) struct Pace {
    /// The bytes in one frame; a multiple of every element size.
    pub block: usize,
    /// The blocks in flight on one link. More than one hides a network's latency.
    pub lanes: usize,
}

impl Pace {
    /// The bytes in flight on one link.
    pub fn stripe(self) -> usize {
        self.block * self.lanes
    }

    /// Goes through all the `steps` for each stripe of parts of at most `longest` bytes. Each item is
    /// the start of a stripe and a step. Empty parts have one stripe, so that their frames are sent.
    pub fn steps_by_stripe(
        self,
        longest: usize,
        steps: Range<usize>,
    ) -> impl Iterator<Item = (usize, usize)> {
        let stripes = (0..longest.max(1)).step_by(self.stripe());
        stripes.flat_map(move |stripe| steps.clone().map(move |step| (stripe, step)))
    }

    /// Where the blocks of the stripe at `start` begin, in parts of at most `longest` bytes.
    pub fn offsets(self, start: usize, longest: usize) -> impl Iterator<Item = usize> {
        (start..longest.clamp(1, start + self.stripe())).step_by(self.block)
    }

    /// The block of `part` at `offset`. An empty part has one empty block, so that its frame is sent.
    pub fn block_of(self, part: Span, offset: usize) -> Option<Span> {
        (offset == 0 || offset < part.len).then(|| part.window(offset, self.block))
    }
}

/// Block sizes, and the buffer sizes at which one algorithm gives way to another, in bytes.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Tuning {
    pub(super) pace: Pace,
    /// The pace of all-reduces that use no scratch area. It can be larger, since no scratch area grows
    /// with it.
    pub(super) all_reduce_pace: Pace,
    /// The largest buffer for recursive doubling.
    pub(super) doubling_max: usize,
    /// The largest buffer for recursive doubling on two ranks, where it sends no more than a ring and
    /// waits for the peer only once.
    pub(super) pair_doubling_max: usize,
    /// The largest part per rank for an all-reduce in two hops.
    pub(super) direct_part_max: usize,
    /// The most ranks that each send to all the others, in an all-gather or another small call.
    pub(super) all_pairs_max: usize,
    /// The most bytes that such a rank sends in an all-reduce of one hop.
    pub(super) one_hop_max: usize,
    /// Takes the place of `one_hop_max` where recursive doubling suits the buffer and would leave no
    /// rank idle. This limit is lower, because recursive doubling adds up only log n buffers, where one
    /// hop adds up n - 1. It is also the limit for a reduce or a broadcast in one hop.
    pub(super) one_hop_max_over_doubling: usize,
    /// The smallest part per rank at which a ring is faster despite its many rounds.
    pub(super) ring_part_min: usize,
    /// The smallest part per rank at which a broadcast scatters.
    pub(super) scatter_part_min: usize,
}

impl Tuning {
    pub fn for_medium(medium: Medium) -> Self {
        match medium {
            Medium::Memory => Self {
                pace: Pace { block: 64 * KIB, lanes: 1 },
                all_reduce_pace: Pace { block: 64 * KIB, lanes: 1 },
                doubling_max: 16 * KIB,
                pair_doubling_max: 512 * KIB,
                direct_part_max: 0,
                all_pairs_max: 8,
                one_hop_max: 32 * KIB,
                one_hop_max_over_doubling: 4 * KIB,
                ring_part_min: 64 * KIB,
                // Within a host the root's link is no bottleneck.
                scatter_part_min: usize::MAX,
            },
            Medium::Loopback => Self {
                pace: Pace { block: 256 * KIB, lanes: 1 },
                all_reduce_pace: Pace { block: 512 * KIB, lanes: 1 },
                doubling_max: 64 * KIB,
                pair_doubling_max: 512 * KIB,
                direct_part_max: 0,
                all_pairs_max: 0,
                one_hop_max: 0,
                one_hop_max_over_doubling: 0,
                ring_part_min: 256 * KIB,
                scatter_part_min: usize::MAX,
            },
            Medium::Network => Self {
                pace: Pace { block: 256 * KIB, lanes: 8 },
                // Enough for 2 Gbit/s across an ocean.
                all_reduce_pace: Pace { block: 256 * KIB, lanes: 64 },
                doubling_max: 32 * KIB,
                pair_doubling_max: 32 * KIB,
                direct_part_max: 4096 * KIB,
                all_pairs_max: 0,
                one_hop_max: 0,
                one_hop_max_over_doubling: 0,
                ring_part_min: 128 * KIB,
                scatter_part_min: 64 * KIB,
            },
        }
    }
}
