//! A step as the bindings make it. That is the only way in which Rust can pass a buffer that is only to
//! be read, or a buffer in several slices, which here stands for the strided layout.

use allhands::binding::{Collective, Outcome, Started};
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
    use Place::*;
    let by_role = |of_root, of_others| if rank == step.root { of_root } else { of_others };
    let (place, reduces) = match step.call.as_str() {
        _ if !matches!(step.layout.as_str(), "read_only" | "strided") => return None,
        "all_reduce" | "scan" | "exclusive_scan" => (Overwritten, true),
        "reduce" => (by_role(Overwritten, Unchanged), true),
        "reduce_scatter" => (Output, true),
        "broadcast" => (by_role(Unchanged, Overwritten), false),
        "all_gather" | "scatter" | "scatter_v" | "all_to_all" => (Output, false),
        "all_gather_v" | "all_to_all_v" => (OutputParts, false),
        "gather" => (by_role(Output, Nowhere), false),
        "gather_v" => (by_role(OutputParts, Nowhere), false),
        _ => return None,
    };
    let mut collective = Collective::of(step.call.parse().unwrap()).counts(step.counts.clone());
    collective.op = reduces.then(|| step.op());
    collective.root = if collective.kind.is_rooted() { step.root } else { 0 };
    Some((collective, place))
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
        let send = Started::send(comm, step.values::<T>(input), to, tag);
        return Some(then(outcome::<T>(comm, send), |_| Parts::new()));
    }
    let (collective, place) =
        describe(step, comm.rank()).filter(|it| it.1 != Place::Overwritten)?;
    let (call, data) =
        (collective.start(comm, Some(step.values::<T>(input)), None), step.values::<T>(input));
    Some(then(outcome(comm, call), move |outcome| parts(place, data.as_ref(), &[], outcome)))
}

/// Waits on a thread of its own, since the executor's thread has other calls to make.
fn outcome<T: Element>(
    comm: &Communicator,
    call: Started,
) -> impl Future<Output = Result<Outcome<T>>> + use<T> {
    let (comm, (waiter, outcome)) = (comm.clone(), futures::channel::oneshot::channel());
    async move {
        std::thread::spawn(move || {
            call.wait(&comm, None);
            drop(comm);
            waiter.send(call.outcome()).is_ok()
        });
        outcome.await.unwrap()
    }
}
