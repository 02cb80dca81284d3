//! Records all that the hub and each party receive, and looks in it for the parties' inputs.

use std::collections::{BTreeSet, HashMap};
use std::path::Path;

use allhands::binding::Kind;
use allhands::blocking::Communicator;
use allhands::{Op, Result};
use serde_bytes::ByteBuf;
use strum::VariantArray;

use crate::proxy::Proxy;
use crate::{party, run, start_hub};

const SIZE: usize = 4;
const ROOT: usize = 1;

/// A rank's input has a part for each rank. This names a part, as in `(from, to)`.
type Part = (usize, usize);

/// The input of `rank`. Its words are unlike any others, and as `f64` they lie between 1 and 2.
fn input(rank: usize, part_len: usize) -> Vec<u64> {
    let mut rng = fastrand::Rng::with_seed(rank as u64);
    (0..SIZE * part_len).map(|_| (1.0 + rng.f64()).to_bits()).collect()
}

/// Finds the parts of which a word occurs in recorded bytes.
struct Search(HashMap<u64, Part>);

impl Search {
    fn new(part_len: usize) -> Self {
        let mut parts = HashMap::new();
        for from in 0..SIZE {
            for (index, word) in input(from, part_len).into_iter().enumerate() {
                // A float that is summed travels as a wider integer, so we look for the bits of its
                // mantissa at every shift too.
                parts.extend(
                    (0..8).map(|shift| (word >> shift & Self::BITS, (from, index / part_len))),
                );
            }
        }
        Self(parts)
    }

    /// Few enough to lie within a mantissa at any shift, and too many to match by chance.
    const BITS: u64 = (1 << 45) - 1;

    fn found_in(&self, bytes: &[u8]) -> BTreeSet<Part> {
        let word = |at: usize| u64::from_le_bytes(bytes[at..at + 8].try_into().unwrap());
        let candidates = (0..bytes.len().saturating_sub(7)).map(|at| word(at) & Self::BITS);
        // One word that matches in millions of places may still be chance, but two of one part are not. A
        // word counts once, since the hub sends the same masked result to every party.
        let matches = BTreeSet::from_iter(candidates.filter(|it| self.0.contains_key(it)));
        let mut counts = HashMap::<Part, usize>::new();
        matches.iter().for_each(|it| *counts.entry(self.0[it]).or_default() += 1);
        counts.into_iter().filter(|&(_, count)| count > 1).map(|(part, _)| part).collect()
    }
}

/// The bytes of every line of a transcript.
fn read_transcript(path: &Path) -> Vec<u8> {
    let bytes = |line| {
        hex::decode(
            serde_json::from_str::<serde_json::Value>(line).unwrap()["hex"].as_str().unwrap(),
        )
    };
    std::fs::read_to_string(path).unwrap().lines().flat_map(|line| bytes(line).unwrap()).collect()
}

/// Runs a job, and returns all that has passed through the hub, and all that each party could read.
fn record(trusts: bool, work: impl Fn(Communicator) + Sync) -> (Vec<u8>, Vec<Vec<u8>>) {
    let (hub, folder) = (start_hub(SIZE), tempfile::tempdir().unwrap());
    let (proxy, path) =
        (Proxy::to(hub.address()), |rank: usize| folder.path().join(rank.to_string()));
    proxy.record();
    let config = |rank| {
        party(proxy.address, SIZE, rank)
            .federated_trust_server(trusts)
            .federated_transcript_path(path(rank))
    };
    run((0..SIZE).map(config), work);
    (proxy.record(), (0..SIZE).map(|rank| read_transcript(&path(rank))).collect())
}

type Call = fn(&Communicator, Vec<u64>) -> Result<()>;
/// Whether a call gives a part to a rank.
type Gives = fn(Part, usize) -> bool;

fn as_floats(words: Vec<u64>) -> Vec<f64> {
    words.into_iter().map(f64::from_bits).collect()
}

fn as_bytes(words: &[u64]) -> Vec<u8> {
    bytemuck::cast_slice(words).to_vec()
}

/// The calls of one kind, and who may see which part.
fn calls(kind: Kind) -> Vec<(Call, Gives)> {
    let nothing: Gives = |_, _| false;
    let everything: Gives = |_, _| true;
    let to_root: Gives = |_, rank| rank == ROOT;
    let from_root: Gives = |(from, _), _| from == ROOT;
    let own_from_root: Gives = |part, rank| part == (ROOT, rank);
    let own: Gives = |(_, to), rank| to == rank;
    // The difference between rank 1's result and its own input is rank 0's input.
    let first_to_second: Gives = |(from, _), rank| (from, rank) == (0, 1);
    fn counts(input: &[u64]) -> [usize; SIZE] {
        [input.len() / SIZE; SIZE]
    }
    match kind {
        Kind::AllReduce => vec![
            (|comm, mut input| comm.all_reduce(&mut input, Op::Sum), nothing),
            (|comm, input| comm.all_reduce(&mut as_floats(input), Op::Sum), nothing),
            (|comm, input| comm.all_reduce(&mut as_floats(input), Op::Average), nothing),
        ],
        Kind::Reduce => vec![
            (|comm, mut input| comm.reduce(&mut input, Op::Sum, ROOT), nothing),
            (|comm, input| comm.reduce(&mut as_floats(input), Op::Sum, ROOT), nothing),
            (|comm, mut input| comm.reduce(&mut input, Op::Max, ROOT), to_root),
        ],
        Kind::ReduceScatter => vec![
            (|comm, input| comm.reduce_scatter(&input, Op::Sum).map(drop), nothing),
            (|comm, input| comm.reduce_scatter(&as_floats(input), Op::Sum).map(drop), nothing),
            (|comm, input| comm.reduce_scatter(&input, Op::Min).map(drop), own),
        ],
        Kind::Scan => vec![
            (|comm, input| comm.scan(&mut as_floats(input), Op::Sum), first_to_second),
            (|comm, mut input| comm.scan(&mut input, Op::BitOr), |(from, _), rank| from < rank),
        ],
        Kind::ExclusiveScan => {
            vec![(|comm, mut input| comm.exclusive_scan(&mut input, Op::Sum), first_to_second)]
        }
        Kind::Broadcast => vec![(|comm, mut input| comm.broadcast(&mut input, ROOT), from_root)],
        Kind::AllGather => vec![(|comm, input| comm.all_gather(&input).map(drop), everything)],
        Kind::AllGatherV => vec![(|comm, input| comm.all_gather_v(&input).map(drop), everything)],
        Kind::Gather => vec![(|comm, input| comm.gather(&input, ROOT).map(drop), to_root)],
        Kind::GatherV => vec![(|comm, input| comm.gather_v(&input, ROOT).map(drop), to_root)],
        Kind::Scatter => {
            vec![(|comm, input| comm.scatter(Some(&input[..]), ROOT).map(drop), own_from_root)]
        }
        Kind::ScatterV => vec![(
            |comm, input| comm.scatter_v(Some(&input[..]), &counts(&input), ROOT).map(drop),
            own_from_root,
        )],
        Kind::AllToAll => vec![(|comm, input| comm.all_to_all(&input).map(drop), own)],
        Kind::AllToAllV => {
            vec![(|comm, input| comm.all_to_all_v(&input, &counts(&input)).map(drop), own)]
        }
        Kind::BroadcastValue => vec![(
            |comm, input| {
                comm.broadcast_value(Some(ByteBuf::from(as_bytes(&input))), ROOT).map(drop)
            },
            from_root,
        )],
        Kind::AllGatherValue => vec![(
            |comm, input| comm.all_gather_value(ByteBuf::from(as_bytes(&input))).map(drop),
            everything,
        )],
        Kind::AllReduceValue => vec![(
            |comm, input| {
                comm.all_reduce_value(ByteBuf::from(as_bytes(&input)), Ord::max).map(drop)
            },
            everything,
        )],
        Kind::GatherValue => vec![(
            |comm, input| comm.gather_value(ByteBuf::from(as_bytes(&input)), ROOT).map(drop),
            to_root,
        )],
        Kind::ScatterValue => vec![(
            |comm, input| {
                let parts = input.chunks(input.len() / SIZE).map(|it| ByteBuf::from(as_bytes(it)));
                comm.scatter_value(Some(parts.collect()), ROOT).map(drop)
            },
            own_from_root,
        )],
        // These carry no data of the caller's.
        Kind::Barrier | Kind::Newcomers | Kind::Admit | Kind::Split | Kind::Duplicate => Vec::new(),
    }
}

/// The parts that the hub has seen, and for each rank the other ranks' parts that it has seen.
fn seen(call: Call, part_len: usize, trusts: bool) -> (BTreeSet<Part>, Vec<BTreeSet<Part>>) {
    let (hub, parties) = record(trusts, |comm| call(&comm, input(comm.rank(), part_len)).unwrap());
    let search = Search::new(part_len);
    let of_others = |rank: usize| {
        search.found_in(&parties[rank]).into_iter().filter(|it| it.0 != rank).collect()
    };
    (search.found_in(&hub), (0..SIZE).map(of_others).collect())
}

#[test]
fn the_hub_sees_no_part_and_a_party_only_those_that_the_call_gives_it() {
    for &kind in Kind::VARIANTS {
        // An all-reduce of the longer input takes another round.
        let lengths = if kind == Kind::AllReduce { &[8, 3000][..] } else { &[8] };
        for ((call, gives), &part_len) in
            calls(kind).into_iter().flat_map(|it| lengths.iter().map(move |len| (it, len)))
        {
            let parts = || (0..SIZE).flat_map(|from| (0..SIZE).map(move |to| (from, to)));
            let given =
                |rank| parts().filter(|&part| part.0 != rank && gives(part, rank)).collect();
            assert_eq!(
                seen(call, part_len, false),
                (BTreeSet::new(), (0..SIZE).map(given).collect()),
                "{kind}"
            );
        }
    }
}

#[test]
fn the_same_search_finds_the_inputs_of_every_call_in_the_clear() {
    for &kind in Kind::VARIANTS {
        for (call, _) in calls(kind) {
            assert!(seen(call, 8, true).0.contains(&(ROOT, 0)), "{kind}");
        }
    }
    let (gather, _) = calls(Kind::Gather)[0];
    assert!(seen(gather, 8, true).1[0].contains(&(2, 0)));
}

#[test]
fn the_hub_cannot_read_a_result() {
    for trusts in [false, true] {
        let (hub, _) = record(trusts, |comm| {
            // The sum is rank 0's input, but no party's own words are.
            let mut words = input(0, 3000);
            words.iter_mut().for_each(|it| {
                *it = it.wrapping_mul([3, 5, 7, 0u64.wrapping_sub(14)][comm.rank()])
            });
            comm.all_reduce(&mut words, Op::Sum).unwrap();
            assert!(words == input(0, 3000));
        });
        assert_eq!(Search::new(3000).found_in(&hub).len(), if trusts { SIZE } else { 0 });
    }
}

#[test]
fn the_hub_cannot_read_the_reason_for_a_failure() {
    const SECRET: &str = "patient 4711";
    let deeds: [fn(Communicator); 2] = [
        |comm| comm.abort(SECRET),
        |comm| drop(comm.all_reduce_value(0, |_, _| panic!("{SECRET}"))),
    ];
    for (deed, trusts) in deeds.into_iter().flat_map(|deed| [(deed, false), (deed, true)]) {
        let (hub, _) = record(trusts, |comm| {
            comm.barrier().unwrap();
            if comm.rank() == 2 {
                return deed(comm);
            }
            let error =
                comm.all_reduce_value(0, |a, b| a + b).and_then(|_| comm.barrier()).unwrap_err();
            assert!(error.to_string().contains(SECRET), "{error}");
        });
        assert_eq!(hub.windows(SECRET.len()).any(|it| it == SECRET.as_bytes()), trusts);
    }
}
