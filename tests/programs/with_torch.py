"""One rank of a generated job, through `torch.distributed`."""

import os
import warnings
from typing import Any

import allhands.torch  # noqa: F401 - PyTorch 2.13 does not find the backend by itself
import numpy as np
import torch
import torch.distributed as dist
from interpreter import FOLDER, RANK, Finish, given, interpret, is_written, room
from reference import cut
from step import Array, Step, words

OPS = {
    "sum": dist.ReduceOp.SUM,
    "product": dist.ReduceOp.PRODUCT,
    "min": dist.ReduceOp.MIN,
    "max": dist.ReduceOp.MAX,
    "bit_and": dist.ReduceOp.BAND,
    "bit_or": dist.ReduceOp.BOR,
    "bit_xor": dist.ReduceOp.BXOR,
    "average": dist.ReduceOp.AVG,
}

warnings.filterwarnings("ignore", "The given NumPy array is not writable")
warnings.filterwarnings("ignore", category=FutureWarning)
dist.init_process_group(
    "allhands",
    init_method=(FOLDER / "store").as_uri(),
    rank=RANK,
    world_size=int(os.environ["WORLD_SIZE"]),
)
groups: list[Any] = [dist.group.WORLD]


def tensor(array: Array) -> torch.Tensor:
    """A tensor on the array's own memory, so the array shows what a call has written."""
    if array.dtype.name == "bfloat16":
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def tensors(array: Array, counts: list[int]) -> list[torch.Tensor]:
    return [*map(tensor, cut(array, counts))]


def collective(group: Any, step: Step) -> Finish:
    size, is_root = group.size(), group.rank() == step.root
    array = given(step, is_written(step, group.rank()))
    output = room(step, sum(step.lengths))
    ours, whole, op = tensor(array), tensor(output), OPS[step.op]
    result = cut(output, step.lengths) if step.lengths else []
    equal_parts = tensors(output, [len(output) // size] * size)
    how = {"group": group, "async_op": step.start}
    work: Any
    match step.call, step.other_form:
        case "all_reduce", True:
            slices = [*map(tensor, np.array_split(array, 3))]
            work, result = dist.all_reduce_coalesced(slices, op, **how), [array]
        case "all_reduce", _:
            work, result = dist.all_reduce(ours, op, **how), [array]
        case "reduce", _:
            work, result = (
                dist.reduce(ours, None, op, group_dst=step.root, **how),
                [array],
            )
        case "broadcast", _:
            work, result = dist.broadcast(ours, group_src=step.root, **how), [array]
        case "reduce_scatter", True if len(array) % size == 0:
            work = dist.reduce_scatter_tensor(whole, ours, op, **how)
        case "reduce_scatter", _:
            work = dist.reduce_scatter(whole, tensors(array, step.counts), op, **how)
        case "all_gather", True:
            work = dist.all_gather_into_tensor(whole, ours, **how)
        case "all_gather", _:
            work = dist.all_gather(equal_parts, ours, **how)
        case "all_gather_v", _:
            work = dist.all_gather(tensors(output, step.lengths), ours, **how)
        case "gather", _:
            parts = equal_parts if is_root else None
            work = dist.gather(ours, parts, group_dst=step.root, **how)
        case "scatter", _:
            parts = tensors(array, step.counts) if is_root else None
            work = dist.scatter(whole, parts, group_src=step.root, **how)
        case "all_to_all", _:
            work = dist.all_to_all_single(whole, ours, **how)
        case "all_to_all_v", True:
            work = dist.all_to_all_single(whole, ours, step.lengths, step.counts, **how)
        case "all_to_all_v", _:
            outputs, inputs = tensors(output, step.lengths), tensors(array, step.counts)
            work = dist.all_to_all(outputs, inputs, **how)
        case "barrier", _:
            work = dist.barrier(**how)
        case _:
            raise ValueError(f"PyTorch has no call {step.call}")

    def finish() -> list[Any]:
        if step.start:
            work.wait()
        return result

    return finish


def on_values(group: Any, step: Step) -> list[Any]:
    value, is_root = given(step).tobytes(), group.rank() == step.root
    one: list[Any] = [value]
    each: list[Any] = [None] * group.size()
    match step.call:
        case "broadcast_value":
            dist.broadcast_object_list(one, group=group, group_src=step.root)
            return one
        case "scatter_value":
            parts = [it.tobytes() for it in cut(given(step), step.counts)]
            values = parts if is_root else None
            dist.scatter_object_list(one, values, group=group, group_src=step.root)
            return one
        case "gather_value":
            gathered = each if is_root else None
            dist.gather_object(value, gathered, group=group, group_dst=step.root)
            return gathered or []
    dist.all_gather_object(each, value, group)
    return each


def message(group: Any, step: Step) -> Finish:
    ours, output = tensor(given(step)), room(step, sum(step.lengths))
    how: dict[str, Any] = {"group": group, "tag": step.tag}
    works: list[Any] = []
    sender = None
    match step.call, step.start:
        case "send", True:
            works = [dist.isend(ours, group_dst=step.peer, **how)]
        case "send", False:
            dist.send(ours, group_dst=step.peer, **how)
        case "receive", True:
            works = [dist.irecv(tensor(output), group_src=step.peer, **how)]
        case "receive", False:
            world_rank = dist.recv(tensor(output), group_src=step.peer, **how)
            sender = dist.get_group_rank(group, world_rank)
        case _:
            sending = dist.P2POp(dist.isend, ours, group_peer=step.peer, **how)
            into = tensor(output)
            receiving = dist.P2POp(dist.irecv, into, group_peer=step.source, **how)
            works = dist.batch_isend_irecv([sending, receiving])

    def finish() -> list[Any]:
        for work in works:
            work.wait()
        if step.peer is None:
            source = works[0]._source_rank() if sender is None else sender
            return [output, words(source, how["tag"])]
        return [] if step.call == "send" else [output]

    return finish


def begin(step: Step) -> Finish:
    if step.call in ("split", "duplicate"):
        group, _ = dist.new_subgroups_by_enumeration(step.groups)
        groups.append(group)
        return lambda: [words(group.rank(), group.size())]
    if step.call == "close":
        dist.destroy_process_group(groups.pop())
        return list
    if step.call.endswith("_value"):
        return lambda: on_values(groups[-1], step)
    is_message = step.call in ("send", "receive", "send_receive")
    return (message if is_message else collective)(groups[-1], step)


interpret(begin)
