//! Each collective's result.

use std::collections::BTreeSet;

use fastrand::Rng;

use super::reference::{self, OPS};
use super::{Forced, Planner, WORLD_SIZES, from_input, in_place, network, output, planners};
use crate::call::{Buffer, Buffers, Merge, Received};
use crate::protocol::collective::{Kind, Operator};
use crate::protocol::signature::Signature;
use crate::reduce::{ElementType, Op};

const FORCED: [Forced; 7] = {
    use Forced::*;
    [RecursiveDoubling, HalvingDoubling, Ring, TwoLevel, Tree, ScatterGather, Bruck]
};

struct Case {
    planners: Vec<Planner>,
    signature: Signature,
    rng: Rng,
    /// Says how to find this case again.
    label: String,
    algorithm: &'static str,
}

impl Case {
    fn size(&self) -> usize {
        self.planners.len()
    }

    fn root(&self) -> usize {
        self.signature.root as usize
    }

    fn draw(&mut self, len: usize) -> Vec<u8> {
        reference::draw(self.signature.element, len, &mut self.rng)
    }

    fn equal_inputs(&mut self) -> Vec<Vec<u8>> {
        (0..self.size()).map(|_| self.draw(self.signature.len as usize)).collect()
    }

    /// A part of any length up to the case's, and often an empty one.
    fn unequal_part(&mut self) -> Vec<u8> {
        let len = self.rng.usize(..=self.signature.len as usize) * self.rng.usize(..4).min(1);
        self.draw(len)
    }

    /// Each rank's buffers for a call that usually works in place. Some ranks have their data in an input.
    fn some_out_of_place(&mut self, inputs: &[Vec<u8>]) -> std::vec::IntoIter<Buffers> {
        let is_rooted = self.signature.kind.is_rooted();
        let buffers = inputs.iter().enumerate().map(|(rank, input)| {
            if self.rng.bool() || is_rooted && rank != self.root() {
                return in_place(input);
            }
            Buffers { input: Buffer::owned(input.clone()), ..in_place(&vec![0xa5; input.len()]) }
        });
        Vec::from_iter(buffers).into_iter()
    }

    fn reduced(&self, inputs: &[Vec<u8>]) -> Vec<u8> {
        reference::reduce(self.signature.element, self.signature.op.unwrap(), inputs)
    }

    fn part(&self, bytes: &[u8], rank: usize) -> Vec<u8> {
        reference::part(bytes, self.signature.element, rank, self.size())
    }

    fn expect(
        &mut self,
        buffers: impl Iterator<Item = Buffers>,
        expected: impl Fn(&Self, usize) -> Vec<u8>,
    ) -> Vec<Buffers> {
        let outcome =
            network::run(&self.planners, self.signature, buffers.collect(), &mut self.rng);
        for (rank, buffers) in outcome.buffers.iter().enumerate() {
            assert!(output(buffers) == expected(self, rank), "rank {rank} in {}", self.label);
        }
        self.algorithm = outcome.algorithm;
        outcome.buffers
    }
}

/// The byte counts at which some algorithm changes its ways, for a whole buffer or for each part.
fn edges(size: usize) -> impl Iterator<Item = usize> {
    [16, 24, 40, 48].into_iter().flat_map(move |bytes| [bytes, bytes * size])
}

/// Runs `check` at every world size for every pair of type and operator, and then for every root at
/// every length of note. The seed picks the rest. Returns the algorithms that were used.
fn sweep(kind: Kind, check: impl Fn(&mut Case)) -> Vec<&'static str> {
    let reduces = kind.describe().operator != Operator::Unused;
    let pairs: Vec<(ElementType, Option<Op>)> = <ElementType as strum::VariantArray>::VARIANTS
        .iter()
        .flat_map(|&element| {
            let count = if reference::is_float(element) { 4 } else { 7 };
            let ops = OPS.into_iter().take(if reduces { count } else { 1 });
            ops.map(move |op| (element, reduces.then_some(op)))
        })
        .collect();
    let (mut algorithms, mut seed) = (BTreeSet::new(), 0);
    for size in WORLD_SIZES {
        let lengths = |element: ElementType| -> Vec<usize> {
            let around = edges(size).map(|bytes| bytes / element.size());
            let around = around.flat_map(|len| [len - 1, len, len + 1]);
            [0, 1, size - 1, size + 1, 100 * size / element.size() + 3]
                .into_iter()
                .chain(around)
                .collect()
        };
        let roots = if kind.is_rooted() { size } else { 1 };
        let mut rng = Rng::with_seed(size as u64);
        let mut cases = Vec::new();
        for &pair in &pairs {
            cases.push((pair, rng.usize(..roots), rng.choice(lengths(pair.0)).unwrap()));
        }
        for root in (0..roots).cycle().take(roots.max(4)) {
            let pair = *rng.choice(&pairs).unwrap();
            cases.extend(lengths(pair.0).into_iter().map(|len| (pair, root, len)));
        }
        for ((element, op), root, len) in cases {
            seed += 1;
            let signature = Signature {
                kind,
                element,
                op,
                compression: None,
                root: root as u32,
                len: len as u64,
            };
            let mut case = draw_case(size, signature, seed);
            check(&mut case);
            algorithms.insert(case.algorithm);
        }
    }
    algorithms.into_iter().collect()
}

fn draw_case(size: usize, signature: Signature, seed: u64) -> Case {
    let mut rng = Rng::with_seed(seed);
    let host_count = if rng.bool() { 1 } else { rng.usize(1..=size) };
    let hosts: Vec<usize> = (0..size).map(|_| rng.usize(..host_count)).collect();
    let forced = if rng.bool() { Forced::Auto } else { rng.choice(FORCED).unwrap() };
    let reproducible = forced == Forced::Auto && rng.usize(..4) == 0;
    let tuning = super::tiny_tuning(rng.choice([1, 3]).unwrap());
    Case {
        planners: planners(&hosts, tuning, forced, reproducible),
        label: format!("case {seed}: {signature} on hosts {hosts:?}, {forced:?}, {tuning:?}"),
        signature,
        rng,
        algorithm: "",
    }
}

#[test]
fn all_reduce() {
    let algorithms = sweep(Kind::AllReduce, |case| {
        let inputs = case.equal_inputs();
        let result = case.reduced(&inputs);
        let buffers = case.some_out_of_place(&inputs);
        case.expect(buffers, |_, _| result.clone());
    });
    assert_eq!(
        algorithms,
        ["combine", "direct", "halving_doubling", "recursive_doubling", "ring", "two_level"]
    );
}

#[test]
fn reduce_changes_only_the_root() {
    sweep(Kind::Reduce, |case| {
        let inputs = case.equal_inputs();
        let buffers = case.some_out_of_place(&inputs);
        case.expect(buffers, |case, rank| {
            if rank == case.root() { case.reduced(&inputs) } else { inputs[rank].clone() }
        });
    });
}

#[test]
fn reduce_scatter() {
    let algorithms = sweep(Kind::ReduceScatter, |case| {
        let inputs = case.equal_inputs();
        let result = case.reduced(&inputs);
        let buffers = inputs.iter().map(|input| from_input(input));
        case.expect(buffers, |case, rank| case.part(&result, rank));
    });
    assert_eq!(algorithms, ["all_reduce_and_keep", "combine", "direct", "ring"]);
}

#[test]
fn scans() {
    for (kind, own) in [(Kind::Scan, 1), (Kind::ExclusiveScan, 0)] {
        sweep(kind, |case| {
            let inputs = case.equal_inputs();
            let buffers = case.some_out_of_place(&inputs);
            // The engine gives rank 0 of an exclusive scan its result.
            case.expect(buffers, |case, rank| case.reduced(&inputs[..(rank + own).max(1)]));
        });
    }
}

#[test]
fn broadcast() {
    let algorithms = sweep(Kind::Broadcast, |case| {
        let inputs = case.equal_inputs();
        let buffers = inputs.iter().map(|input| in_place(input));
        case.expect(buffers, |case, _| inputs[case.root()].clone());
    });
    assert_eq!(algorithms, ["direct", "scatter_gather", "tree"]);
}

#[test]
fn all_gather() {
    let algorithms = sweep(Kind::AllGather, |case| {
        let inputs = case.equal_inputs();
        case.expect(inputs.iter().map(|input| from_input(input)), |_, _| inputs.concat());
    });
    assert_eq!(algorithms, ["bruck", "direct", "ring"]);
}

#[test]
fn all_gather_v() {
    sweep(Kind::AllGatherV, |case| {
        let inputs: Vec<_> = (0..case.size()).map(|_| case.unequal_part()).collect();
        let parts = Received::Parts(inputs.iter().map(|input| input.len() as u64).collect());
        let buffers = inputs.iter().map(|input| from_input(input));
        assert!(case.expect(buffers, |_, _| inputs.concat()).iter().all(|b| b.received == parts));
    });
}

#[test]
fn gather() {
    sweep(Kind::Gather, |case| {
        let inputs = case.equal_inputs();
        case.expect(inputs.iter().map(|input| from_input(input)), |case, rank| {
            if rank == case.root() { inputs.concat() } else { Vec::new() }
        });
    });
}

#[test]
fn scatter() {
    sweep(Kind::Scatter, |case| {
        let (root, whole) = (case.root(), case.draw(case.signature.len as usize));
        let buffers =
            (0..case.size()).map(|rank| from_input(if rank == root { &whole } else { &[] }));
        case.expect(buffers, |case, rank| case.part(&whole, rank));
    });
}

#[test]
fn gather_v() {
    sweep(Kind::GatherV, |case| {
        let inputs: Vec<_> = (0..case.size()).map(|_| case.unequal_part()).collect();
        let buffers = case.expect(inputs.iter().map(|input| from_input(input)), |case, rank| {
            if rank == case.root() { inputs.concat() } else { Vec::new() }
        });
        let parts = Received::Parts(inputs.iter().map(|input| input.len() as u64).collect());
        assert_eq!(buffers[case.root()].received, parts);
    });
}

#[test]
fn scatter_v() {
    sweep(Kind::ScatterV, |case| {
        let parts: Vec<_> = (0..case.size()).map(|_| case.unequal_part()).collect();
        let mut buffers: Vec<_> = parts.iter().map(|_| from_input(&[])).collect();
        let part_bytes = parts.iter().map(|part| part.len() as u64).collect();
        buffers[case.root()] = Buffers { part_bytes, ..from_input(&parts.concat()) };
        let results = case.expect(buffers.into_iter(), |_, rank| parts[rank].clone());
        assert!(results.iter().zip(parts).all(|(it, part)| it.counts::<u8>() == [part.len()]));
    });
}

#[test]
fn all_to_all() {
    sweep(Kind::AllToAll, |case| {
        case.signature.len = case.signature.len.next_multiple_of(case.size() as u64);
        let inputs = case.equal_inputs();
        case.expect(inputs.iter().map(|input| from_input(input)), |case, rank| {
            inputs.iter().flat_map(|input| case.part(input, rank)).collect()
        });
    });
}

#[test]
fn all_to_all_v() {
    sweep(Kind::AllToAllV, |case| {
        let size = case.size();
        case.signature.len = case.signature.len.div_ceil(size as u64);
        let parts: Vec<Vec<_>> =
            (0..size).map(|_| (0..size).map(|_| case.unequal_part()).collect()).collect();
        let buffers = parts.iter().map(|parts| Buffers {
            part_bytes: parts.iter().map(|part| part.len() as u64).collect(),
            ..from_input(&parts.concat())
        });
        case.expect(buffers, |_, rank| parts.iter().flat_map(|from| from[rank].clone()).collect());
    });
}

/// The network checks that no rank finishes a call without a root before all have begun it.
#[test]
fn barrier() {
    sweep(Kind::Barrier, |case| {
        case.expect((0..case.size()).map(|_| Buffers::default()), |_, _| Vec::new());
    });
}

#[test]
fn broadcast_value() {
    sweep(Kind::BroadcastValue, |case| {
        let (root, value) = (case.root(), case.draw(case.signature.len as usize));
        let buffers =
            (0..case.size()).map(|rank| in_place(if rank == root { &value } else { &[] }));
        case.expect(buffers, |_, _| value.clone());
    });
}

#[test]
fn all_reduce_value_merges_in_rank_order() {
    sweep(Kind::AllReduceValue, |case| {
        let values: Vec<_> = (0..case.size()).map(|_| case.unequal_part()).collect();
        let buffers = values.iter().map(|value| Buffers {
            merge: Some(Merge(Box::new(|lower, higher| Ok([lower, higher].concat())))),
            ..in_place(value)
        });
        case.expect(buffers, |_, _| values.concat());
    });
}
