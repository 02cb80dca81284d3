"""Implements each of torch's collectives with blocking calls on a communicator.

Each function takes the tensors that it writes, and then the tensors that it reads. All are in host memory.
"""

import sys
from collections.abc import Callable
from typing import TypeAlias

import numpy as np
import torch
from torch.distributed import ReduceOp

from .._communicator import Communicator, Op
from .._errors import MismatchError
from ._pages import advise_huge_pages
from ._tensors import (
    BYTE_FLOATS,
    BadArgument,
    Tensors,
    check_device,
    check_one_dtype,
    check_room,
    fill,
    flat,
    flat_and_apart,
    is_used_in_place,
    joined,
    overwrite,
    view,
)

Collective: TypeAlias = Callable[..., None]

# For a smaller input, cutting the output into pieces takes longer than a copy.
_LEAST_ITEMS_TO_CUT = 1 << 16

SUM: int = ReduceOp.SUM.value
# By number, since hashing or comparing one of torch's enums takes a microsecond.
_OPS: dict[int, Op] = {
    SUM: "sum",
    ReduceOp.AVG.value: "average",
    ReduceOp.PRODUCT.value: "product",
    ReduceOp.MIN.value: "min",
    ReduceOp.MAX.value: "max",
    ReduceOp.BAND.value: "bit_and",
    ReduceOp.BOR.value: "bit_or",
    ReduceOp.BXOR.value: "bit_xor",
}


def all_reduce(comm: Communicator, tensors: Tensors, _: Tensors, op: int) -> None:
    is_one_sum = len(tensors) == 1 and op == SUM
    if is_one_sum and comm._handle.sum_tensor(tensors[0], sys._getframe()):
        return
    if len(tensors) == 1 and tensors[0].is_sparse:
        _sum_sparse(comm, tensors[0], op)
    else:
        _run(comm, "all_reduce", tensors, [], _operator(op, tensors))


def reduce(
    comm: Communicator, outputs: Tensors, tensors: Tensors, op: int, root: int
) -> None:
    values = comm.reduce(joined(tensors), _operator(op, tensors), root)
    # In these cases `joined` has made a copy, so the result is not in the tensors yet.
    if len(outputs) > 1 or not all(map(is_used_in_place, outputs)):
        fill(outputs, values)


def reduce_scatter(
    comm: Communicator, outputs: Tensors, inputs: Tensors, op: int
) -> None:
    """For each output, `inputs` has a tensor for each rank, or one to be cut into equal parts."""
    for output, parts in zip(outputs, _shared_out(inputs, outputs), strict=True):
        name, lengths = _operator(op, parts), [tensor.numel() for tensor in parts]
        if len(parts) > 1:
            _check_count(comm, parts)
        if len(set(lengths)) == 1:
            _check_even(comm, sum(lengths))
            check_room([output], sum(lengths) // comm.world_size)
            _run(comm, "reduce_scatter", [output], parts, name)
        else:
            _check_alike(comm, "the parts' lengths", lengths)
            part = comm.all_reduce(joined(parts), name)[sum(lengths[: comm.rank]) :]
            fill([output], part[: lengths[comm.rank]])


def broadcast(
    comm: Communicator, outputs: Tensors, tensors: Tensors, root: int
) -> None:
    _run(comm, "broadcast", outputs, [] if outputs else tensors, root)


def all_gather(comm: Communicator, outputs: Tensors, inputs: Tensors) -> None:
    for parts, tensor in zip(_shared_out(outputs, inputs), inputs, strict=True):
        if len({part.numel() for part in parts}) > 1:
            _check_count(comm, parts)
            _check_lengths(parts, _run(comm, "all_gather_v", parts, [tensor]))
        else:
            _check_parts(comm, parts, tensor)
            _run(comm, "all_gather", parts, [tensor])


def all_gather_single(comm: Communicator, outputs: Tensors, inputs: Tensors) -> None:
    for output, tensor in zip(outputs, inputs, strict=True):
        _run(comm, "all_gather", _around_own_part(comm, output, tensor), [tensor])


def gather(comm: Communicator, outputs: Tensors, inputs: Tensors, root: int) -> None:
    if comm.rank == root:
        _check_parts(comm, outputs, inputs[0])
    gather_single(comm, outputs, inputs, root)


def gather_single(
    comm: Communicator, outputs: Tensors, inputs: Tensors, root: int
) -> None:
    _run(comm, "gather", outputs if comm.rank == root else [], inputs, root)


def scatter(comm: Communicator, outputs: Tensors, inputs: Tensors, root: int) -> None:
    if comm.rank == root:
        _check_parts(comm, inputs, outputs[0])
    (count,) = _run(comm, "scatter", outputs, inputs if comm.rank == root else [], root)
    check_room(outputs, count)


def all_to_all(comm: Communicator, outputs: Tensors, inputs: Tensors) -> None:
    _check_count(comm, outputs)
    counts = [tensor.numel() for tensor in inputs]
    _check_lengths(outputs, _run(comm, "all_to_all_v", outputs, inputs, counts))


def all_to_all_single(
    comm: Communicator,
    outputs: Tensors,
    inputs: Tensors,
    output_rows: list[int],
    input_rows: list[int],
) -> None:
    pieces = _cut(comm, outputs[0], output_rows)
    counts = [part.numel() for part in _cut(comm, inputs[0], input_rows)]
    _check_lengths(pieces, _run(comm, "all_to_all_v", outputs, inputs, counts))


def barrier(comm: Communicator, *_: Tensors) -> None:
    comm.barrier()


def _shared_out(tensors: Tensors, owners: Tensors) -> list[Tensors]:
    """As many of `tensors` for each of `owners`, in order."""
    if not owners or not tensors or len(tensors) % len(owners):
        raise BadArgument(f"{len(tensors)} tensors do not go with {len(owners)}")
    share = len(tensors) // len(owners)
    return [tensors[start : start + share] for start in range(0, len(tensors), share)]


def _around_own_part(
    comm: Communicator, output: torch.Tensor, own: torch.Tensor
) -> Tensors:
    """The pieces into which an all-gather writes `output`.

    FSDP's input is already this rank's part of the output. The call cannot write what it reads, so it
    writes that part to a spare tensor. Copying the input aside would take one copy more.
    """
    length = own.numel()
    if length < _LEAST_ITEMS_TO_CUT or output.numel() != length * comm.world_size:
        return [output]
    # This refuses the tensors that have no address.
    for tensor in output, own:
        view(tensor)
    start = comm.rank * length
    is_in_place = (
        is_used_in_place(output)
        and is_used_in_place(own)
        and own.data_ptr() == output.data_ptr() + start * output.element_size()
    )
    if not is_in_place:
        return [output]
    whole = output.detach().view(-1)
    return [whole[:start], whole.new_empty(length), whole[start + length :]]


def _run(
    comm: Communicator,
    name: str,
    outputs: Tensors,
    inputs: Tensors,
    argument: object = None,
) -> list[int]:
    """Makes a call on the tensors where they lie, as if each list were joined end to end."""
    reduces = name in ("all_reduce", "reduce_scatter")
    arrays, copied = flat_and_apart(outputs, inputs, name == "all_reduce", reduces)
    check_one_dtype(outputs)
    check_one_dtype(inputs)
    if outputs and inputs and outputs[0].dtype != inputs[0].dtype:
        raise BadArgument("the output has another dtype than the input")
    if arrays and (dtype := (outputs or inputs)[0].dtype) in BYTE_FLOATS:
        # The call itself sees only bytes.
        _check_alike(comm, "the tensors", str(dtype))
    written, read = arrays[: len(outputs)], arrays[len(outputs) :]
    for tensor in outputs:
        advise_huge_pages(tensor)
    counts = comm._handle.run_on_pieces(name, written, read, argument)
    for index in copied:
        fill([outputs[index]], written[index])
    return counts


def _sum_sparse(comm: Communicator, tensor: torch.Tensor, op: int) -> None:
    """For the gradient of a sparse embedding. Each rank adds up all ranks' entries."""
    check_device(tensor)
    name = _operator(op, [tensor])
    if name not in ("sum", "average"):
        raise BadArgument("a sparse tensor can only be summed or averaged")
    own = tensor.detach().coalesce()
    _check_alike(
        comm,
        "the operator, shape and sparse dimensions",
        (name, tuple(own.shape), own.sparse_dim()),
    )
    entries = int(comm.all_reduce(np.array(own._nnz())))
    indices = own.indices().new_empty(entries, own.sparse_dim())
    values = own.values().new_empty(entries, *own.values().shape[1:])
    for everyone, ours in (indices, own.indices().T), (values, own.values()):
        fill([everyone], np.concatenate(comm.all_gather_v(flat(ours))))
    total = torch.sparse_coo_tensor(indices.T, values, own.shape, check_invariants=True)
    total = total.coalesce()
    overwrite(tensor, total if name == "sum" else total / comm.world_size)


def _operator(op: int, tensors: Tensors) -> Op:
    if op not in _OPS:
        raise BadArgument(f"{ReduceOp.RedOpType(op)} is not supported")
    if tensors[0].dtype in BYTE_FLOATS:
        raise BadArgument(f"{tensors[0].dtype} is not supported in a reduction")
    name, dtype = _OPS[op], tensors[0].dtype
    if name == "average" and not (dtype.is_floating_point or dtype.is_complex):
        raise BadArgument(f"an average cannot be of {dtype}")
    return name


def _cut(comm: Communicator, tensor: torch.Tensor, rows: list[int]) -> Tensors:
    length = len(tensor) if tensor.dim() else 1
    if not rows:
        _check_even(comm, length)
        rows = [length // comm.world_size] * comm.world_size
    if len(rows) != comm.world_size or min(rows) < 0 or sum(rows) != length:
        problem = f"do not cut a length of {length} for {comm.world_size} ranks"
        raise BadArgument(f"the split sizes {rows} {problem}")
    return list(torch.atleast_1d(tensor.detach()).split(rows))


def _check_alike(comm: Communicator, what: str, ours: object) -> None:
    """Compares something that the ranks must agree on, but that the call's signature does not hold."""
    (first, firsts), *others = comm.all_gather_value((comm._handle.world_rank, ours))
    for rank, theirs in others:
        if theirs != firsts:
            problem = f"{what} are {firsts} on rank {first} but {theirs} on rank {rank}"
            raise MismatchError(problem, sorted([first, rank]))


def _check_even(comm: Communicator, length: int) -> None:
    if length % comm.world_size:
        raise BadArgument(
            f"a length of {length} does not make {comm.world_size} equal parts"
        )


def _check_count(comm: Communicator, tensors: Tensors) -> None:
    if len(tensors) != comm.world_size:
        raise BadArgument(
            f"there are {len(tensors)} tensors for {comm.world_size} ranks"
        )


def _check_parts(comm: Communicator, parts: Tensors, like: torch.Tensor) -> None:
    _check_count(comm, parts)
    _check_lengths(parts, [like.numel()] * len(parts))


def _check_lengths(parts: Tensors, lengths: list[int]) -> None:
    for rank, (part, length) in enumerate(zip(parts, lengths, strict=True)):
        if part.numel() != length:
            problem = f"has {part.numel()} elements, not {length}"
            raise BadArgument(f"the tensor for rank {rank} {problem}")
