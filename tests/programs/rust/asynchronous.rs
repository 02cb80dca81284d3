//! A step as a call of the async handle.

use allhands::{Communicator, Element, ErrorKind, Result};
use bytemuck::Pod;
use futures::FutureExt;

use crate::step::{Parts, Pending, Step, cut, join, message, probed, ragged, whole};

pub fn then<R>(
    call: impl Future<Output = Result<R>> + 'static,
    finish: impl FnOnce(R) -> Parts + 'static,
) -> Pending {
    async { call.await.map(finish) }.boxed_local()
}

pub fn call<T: Element + Pod>(comm: &Communicator, step: &Step, input: &[u8]) -> Pending {
    let (data, output, root) = (step.values::<T>(input), step.room::<T>(), step.root);
    let is_root = comm.rank() == root;
    match (step.call.as_str(), step.other_form, step.envelope()) {
        ("all_reduce", ..) => then(comm.all_reduce(data, step.op()), whole),
        ("reduce", ..) => then(comm.reduce(data, step.op(), root), whole),
        ("reduce_scatter", ..) => then(comm.reduce_scatter(data, step.op()), whole),
        ("scan", ..) => then(comm.scan(data, step.op()), whole),
        ("exclusive_scan", ..) => then(comm.exclusive_scan(data, step.op()), whole),
        ("broadcast", ..) => then(comm.broadcast(data, root), whole),
        ("all_gather", true, _) => then(comm.all_gather_into(data, output), |(_, all)| whole(all)),
        ("all_gather", ..) => then(comm.all_gather(data), whole),
        ("all_gather_v", true, _) => {
            then(comm.all_gather_v_into(data, output), |(_, all, counts)| {
                cut(all.as_ref(), &counts)
            })
        }
        ("all_gather_v", ..) => then(comm.all_gather_v(data), ragged),
        ("gather", true, _) if is_root => {
            then(comm.gather_into(data, output, root), |(_, all)| whole(all))
        }
        ("gather", ..) => then(comm.gather(data, root), |all| all.map_or(Parts::new(), whole)),
        ("gather_v", ..) => then(comm.gather_v(data, root), |all| all.map_or(Parts::new(), ragged)),
        ("scatter", ..) => then(comm.scatter(is_root.then_some(data), root), whole),
        ("scatter_v", ..) => {
            then(comm.scatter_v(is_root.then_some(data), &step.counts, root), whole)
        }
        ("all_to_all", ..) => then(comm.all_to_all(data), whole),
        ("all_to_all_v", ..) => then(comm.all_to_all_v(data, &step.counts), ragged),
        ("send", _, Some((to, tag))) => then(comm.send(data, to, tag), |_| Parts::new()),
        ("receive", _, None) => then(comm.receive_any::<T>(step.peer, step.tag), message),
        ("receive", true, Some((from, tag))) => then(comm.receive_into(output, from, tag), whole),
        ("receive", _, Some((from, tag))) => then(comm.receive::<T>(from, tag), whole),
        _ => call_on_one_type(comm, step, input),
    }
}

fn call_on_one_type(comm: &Communicator, step: &Step, input: &[u8]) -> Pending {
    let (value, root) = (input.to_vec(), step.root);
    let is_root = comm.rank() == root;
    match (step.call.as_str(), step.envelope()) {
        ("all_reduce_compressed", _) => {
            let call = comm.all_reduce_compressed(step.values::<f32>(input), step.compressor());
            then(call, |(sums, _)| whole(sums))
        }
        ("barrier", _) => then(comm.barrier(), |()| Parts::new()),
        ("broadcast_value", _) => then(comm.broadcast_value(is_root.then_some(value), root), whole),
        ("all_gather_value", _) => comm.all_gather_value(value).boxed_local(),
        ("gather_value", _) => then(comm.gather_value(value, root), Option::unwrap_or_default),
        ("scatter_value", _) => {
            then(comm.scatter_value(is_root.then(|| cut(input, &step.counts)), root), whole)
        }
        ("all_reduce_value", _) => then(comm.all_reduce_value(value, join), whole),
        ("send_value", Some((to, tag))) => {
            then(comm.send_value(&value, to, tag), |()| Parts::new())
        }
        ("receive_value", _) => then(comm.receive_value::<Vec<u8>>(step.peer, step.tag), message),
        ("probe", _) => then(comm.probe(step.peer, step.tag), probed),
        ("cancel", Some((from, tag))) => {
            let receive = comm.receive::<u8>(from, tag);
            comm.cancel_receives(from, tag);
            let is_cancelled = |error: allhands::Error| error.kind() == ErrorKind::Cancelled;
            receive.map(move |it| Ok(whole([u8::from(it.is_err_and(is_cancelled))]))).boxed_local()
        }
        (other, _) => panic!("the async handle has no call {other}"),
    }
}
