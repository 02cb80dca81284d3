//! A step as a call of the blocking handle.

use allhands::blocking::Communicator;
use allhands::{Element, Result};
use bytemuck::Pod;

use crate::step::{Parts, Step, cut, join, message, probed, ragged, whole};

pub fn call<T: Element + Pod>(comm: &Communicator, step: &Step, input: &[u8]) -> Result<Parts> {
    let (mut values, mut room) = (step.values::<T>(input), step.room::<T>());
    let (data, output, root) = (values.as_mut(), room.as_mut(), step.root);
    let is_root = comm.rank() == root;
    match (step.call.as_str(), step.other_form, step.envelope()) {
        ("all_reduce", true, _) => {
            let mut slices = Vec::from_iter(data.chunks_mut(data.len() / 5 + 1));
            comm.all_reduce_many(&mut slices, step.op()).map(|()| whole(data))
        }
        ("all_reduce", ..) => comm.all_reduce(data, step.op()).map(|()| whole(data)),
        ("reduce", ..) => comm.reduce(data, step.op(), root).map(|()| whole(data)),
        ("reduce_scatter", ..) => comm.reduce_scatter(data, step.op()).map(whole),
        ("scan", ..) => comm.scan(data, step.op()).map(|()| whole(data)),
        ("exclusive_scan", ..) => comm.exclusive_scan(data, step.op()).map(|()| whole(data)),
        ("broadcast", ..) => comm.broadcast(data, root).map(|()| whole(data)),
        ("all_gather", true, _) => comm.all_gather_into(data, output).map(|()| whole(output)),
        ("all_gather", ..) => comm.all_gather(data).map(whole),
        ("all_gather_v", true, _) => {
            comm.all_gather_v_into(data, output).map(|counts| cut(output, &counts))
        }
        ("all_gather_v", ..) => comm.all_gather_v(data).map(ragged),
        ("gather", true, _) if is_root => {
            comm.gather_into(data, output, root).map(|()| whole(output))
        }
        ("gather", ..) => comm.gather(data, root).map(|all| all.map_or(Parts::new(), whole)),
        ("gather_v", ..) => comm.gather_v(data, root).map(|all| all.map_or(Parts::new(), ragged)),
        ("scatter", ..) => comm.scatter(is_root.then_some(data), root).map(whole),
        ("scatter_v", ..) => comm.scatter_v(is_root.then_some(data), &step.counts, root).map(whole),
        ("all_to_all", ..) => comm.all_to_all(data).map(whole),
        ("all_to_all_v", ..) => comm.all_to_all_v(data, &step.counts).map(ragged),
        ("send", _, Some((to, tag))) => comm.send(data, to, tag).map(|()| Parts::new()),
        ("receive", _, None) => comm.receive_any::<T>(step.peer, step.tag).map(message),
        ("receive", true, Some((from, tag))) => {
            comm.receive_into(output, from, tag).map(|()| whole(output))
        }
        ("receive", _, Some((from, tag))) => comm.receive::<T>(from, tag).map(whole),
        _ => call_on_one_type(comm, step, input),
    }
}

fn call_on_one_type(comm: &Communicator, step: &Step, input: &[u8]) -> Result<Parts> {
    let (value, root) = (input.to_vec(), step.root);
    let is_root = comm.rank() == root;
    match (step.call.as_str(), step.envelope()) {
        ("all_reduce_compressed", _) => {
            let mut values = step.values::<f32>(input);
            comm.all_reduce_compressed(values.as_mut(), &mut step.compressor())?;
            Ok(whole(values))
        }
        ("barrier", _) => comm.barrier().map(|()| Parts::new()),
        ("broadcast_value", _) => comm.broadcast_value(is_root.then_some(value), root).map(whole),
        ("all_gather_value", _) => comm.all_gather_value(value),
        ("gather_value", _) => comm.gather_value(value, root).map(Option::unwrap_or_default),
        ("scatter_value", _) => {
            comm.scatter_value(is_root.then(|| cut(input, &step.counts)), root).map(whole)
        }
        ("all_reduce_value", _) => comm.all_reduce_value(value, join).map(whole),
        ("send_value", Some((to, tag))) => comm.send_value(&value, to, tag).map(|()| Parts::new()),
        ("receive_value", _) => comm.receive_value::<Vec<u8>>(step.peer, step.tag).map(message),
        ("probe", _) => comm.probe(step.peer, step.tag).map(probed),
        (other, _) => panic!("the blocking handle has no call {other}"),
    }
}
