//! Every machine against a sequential reference, with its messages in shuffled order.
//!
//! Blocks and thresholds are shrunk to a few elements, so that short buffers lie on both sides of
//! them all. The tests in `tests/group` use the real ones.

mod choices;
mod collectives;
mod network;
mod properties;
mod reference;

use super::layout::Pace;
use super::{Planner, Tuning};
use crate::call::{Buffer, Buffers};
use crate::config::Algorithm as Forced;
use crate::protocol::control::Hosts;

const WORLD_SIZES: [usize; 11] = [1, 2, 3, 4, 5, 6, 7, 8, 9, 13, 16];

fn tiny_tuning(lanes: usize) -> Tuning {
    let pace = Pace { block: 16, lanes };
    Tuning {
        pace,
        all_reduce_pace: pace,
        doubling_max: 24,
        pair_doubling_max: 48,
        direct_part_max: 24,
        all_pairs_max: 4,
        one_hop_max: 48,
        one_hop_max_over_doubling: 24,
        ring_part_min: 40,
        scatter_part_min: 24,
    }
}

/// The planner of each rank, whose host is in `hosts`.
fn planners(hosts: &[usize], tuning: Tuning, forced: Forced, reproducible: bool) -> Vec<Planner> {
    let planner = |rank| Planner::new(rank, &Hosts::new(hosts), tuning, forced, reproducible);
    (0..hosts.len()).map(planner).collect()
}

fn in_place(bytes: &[u8]) -> Buffers {
    Buffers { output: Buffer::resizable(bytes.to_vec()), ..Buffers::default() }
}

fn from_input(bytes: &[u8]) -> Buffers {
    Buffers { input: Buffer::owned(bytes.to_vec()), ..in_place(&[]) }
}

fn output(buffers: &Buffers) -> &[u8] {
    buffers.output.piece(0, buffers.output.len())
}
