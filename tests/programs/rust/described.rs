//! A step as the bindings make it. That is the only way in which Rust can pass a buffer that is only to
//! be read, or a buffer in several slices, which here stands for the strided layout.

use allhands::binding::{self, Collective, Outcome};
use allhands::{Communicator, Element, Result, blocking};
use bytemuck::Pod;

use crate::asynchronous::then;
use crate::step::{Parts, Pending, Step, cut, whole};

/// Where a call's result is on one rank.
#[derive(Clone, Copy, PartialEq)]
enum Place {
    /// The call writes to its one buffer.
    Overwritten,
    /// The call has one buffer, and only reads it on this rank.
    Unchanged,
    Nowhere,
    Output,
    /// The output has a part from each rank.
    OutputParts,
}

fn describe(step: &Step, rank: usize) -> Option<(Collective, Place)> {
    use {Collective::*, Place::*};
    let (root, counts) = (step.root, step.counts.clone());
    let by_role = |of_root, of_others| if rank == root { of_root } else { of_others };
    Some(match step.call.as_str() {
        _ if !matches!(step.layout.as_str(), "read_only" | "strided") => return None,
        "all_reduce" => (AllReduce(step.op()), Overwritten),
        "reduce" => (Reduce(step.op(), root), by_role(Overwritten, Unchanged)),
        "reduce_scatter" => (ReduceScatter(step.op()), Output),
        "scan" => (Scan(step.op()), Overwritten),
        "exclusive_scan" => (ExclusiveScan(step.op()), Overwritten),
        "broadcast" => (Broadcast(root), by_role(Unchanged, Overwritten)),
        "all_gather" => (AllGather, Output),
        "all_gather_v" => (AllGatherV, OutputParts),
        "gather" => (Gather(root), by_role(Output, Nowhere)),
        "gather_v" => (GatherV(root), by_role(OutputParts, Nowhere)),
        "scatter" => (Scatter(root), Output),
        "scatter_v" => (ScatterV(counts, root), Output),
        "all_to_all" => (AllToAll, Output),
        "all_to_all_v" => (AllToAllV(counts), OutputParts),
        _ => return None,
    })
}

fn parts<T: Pod>(place: Place, data: &[T], output: &[T], outcome: Outcome<T>) -> Parts {
    let output = outcome.values.as_deref().unwrap_or(output);
    match place {
        Place::Overwritten | Place::Unchanged => whole(data),
        Place::Nowhere => Parts::new(),
        Place::Output => whole(output),
        Place::OutputParts => cut(output, &outcome.counts),
    }
}

pub fn run<T: Element + Pod>(
    comm: &blocking::Communicator,
    step: &Step,
    input: &[u8],
) -> Option<Result<Parts>> {
    let (collective, place) = describe(step, comm.rank())?;
    let (mut values, mut room) = (step.values::<T>(input), step.room::<T>());
    let (data, output) = (values.as_mut(), room.as_mut());
    let (read, written): (&[T], &mut [T]) = match place {
        Place::Overwritten => (&[], data),
        Place::Unchanged => (data, &mut []),
        _ => (data, output),
    };
    let slice_len = |len| if step.layout == "strided" { len / 7 + 1 } else { usize::MAX };
    let (inputs, outputs) =
        (read.chunks(slice_len(read.len())), written.chunks_mut(slice_len(written.len())));
    let outcome = collective.run(comm, inputs, outputs);
    Some(outcome.map(|outcome| parts(place, values.as_ref(), room.as_ref(), outcome)))
}

/// A call that is started in this way drops its buffers, so it cannot show a result that it made in place.
pub fn start<T: Element + Pod>(comm: &Communicator, step: &Step, input: &[u8]) -> Option<Pending> {
    if let ("send", "read_only", Some((to, tag))) = (&*step.call, &*step.layout, step.envelope()) {
        let (send, _) = binding::send(comm, step.values::<T>(input), to, tag);
        return Some(then(send, |_| Parts::new()));
    }
    let (collective, place) =
        describe(step, comm.rank()).filter(|it| it.1 != Place::Overwritten)?;
    let (call, data) =
        (collective.start(comm, Some(step.values::<T>(input)), None), step.values::<T>(input));
    Some(then(call, move |outcome| parts(place, data.as_ref(), &[], outcome)))
}
