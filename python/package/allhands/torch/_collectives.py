"""Each of torch's collectives as blocking calls on a communicator."""

from typing import TypeAlias

import numpy as np
import torch
from torch.distributed import ReduceOp

from .._communicator import Communicator, Op
from .._errors import MismatchError
from ._tensors import BadArgument, check_device, fill, flat, joined, write_back

Tensors: TypeAlias = list[torch.Tensor]

# By number, since hashing or comparing one of torch's enums takes a microsecond.
_AVERAGE = ReduceOp.AVG.value
_OPS: dict[int, Op] = {
    ReduceOp.SUM.value: "sum",
    _AVERAGE: "sum",
    ReduceOp.PRODUCT.value: "product",
    ReduceOp.MIN.value: "min",
    ReduceOp.MAX.value: "max",
    ReduceOp.BAND.value: "bit_and",
    ReduceOp.BOR.value: "bit_or",
    ReduceOp.BXOR.value: "bit_xor",
}


def all_reduce(comm: Communicator, tensors: Tensors, op: int) -> None:
    if len(tensors) == 1 and tensors[0].is_sparse:
        _sum_sparse(comm, tensors[0], op)
    else:
        write_back(tensors, comm.all_reduce(joined(tensors), _begin(comm, op, tensors)))
    _average(comm, tensors, op)


def reduce(comm: Communicator, tensors: Tensors, op: int, root: int) -> None:
    write_back(tensors, comm.reduce(joined(tensors), _begin(comm, op, tensors), root))
    if comm.rank == root:
        _average(comm, tensors, op)


def reduce_scatter(
    comm: Communicator, output: torch.Tensor, inputs: Tensors, op: int
) -> None:
    """`inputs` has a tensor for each rank, or one to be cut into equal parts."""
    values, name = joined(inputs), _begin(comm, op, inputs)
    lengths = [tensor.numel() for tensor in inputs]
    if len(inputs) > 1:
        _check_count(comm, inputs)
    if len(set(lengths)) == 1:
        _check_even(comm, len(values))
        part = comm.reduce_scatter(values, name)
    else:
        _check_alike(comm, "the parts' lengths", lengths)
        part = comm.all_reduce(values, name)[sum(lengths[: comm.rank]) :]
        part = part[: lengths[comm.rank]]
    fill([output], part)
    _average(comm, [output], op)


def broadcast(comm: Communicator, tensors: Tensors, root: int) -> None:
    write_back(tensors, comm.broadcast(joined(tensors), root))


def all_gather(comm: Communicator, outputs: Tensors, tensor: torch.Tensor) -> None:
    _check_parts(comm, outputs, tensor)
    fill(outputs, comm.all_gather(flat(tensor)))


def all_gather_into(
    comm: Communicator, output: torch.Tensor, tensor: torch.Tensor
) -> None:
    part, out = flat(tensor), flat(output)
    # It is usual for the input to be this rank's part of the output.
    if np.may_share_memory(part, out):
        part = part.copy()
    write_back([output], comm.all_gather(part, out=out))


def gather(
    comm: Communicator, outputs: Tensors, tensor: torch.Tensor, root: int
) -> None:
    if comm.rank == root:
        _check_parts(comm, outputs, tensor)
    if (gathered := comm.gather(flat(tensor), root)) is not None:
        fill(outputs, gathered)


def scatter(
    comm: Communicator, output: torch.Tensor, inputs: Tensors, root: int
) -> None:
    if comm.rank == root:
        _check_parts(comm, inputs, output)
    fill(
        [output], comm.scatter(joined(inputs if comm.rank == root else [output]), root)
    )


def all_to_all(comm: Communicator, outputs: Tensors, inputs: Tensors) -> None:
    _check_count(comm, outputs)
    parts = comm.all_to_all_v(joined(inputs), [tensor.numel() for tensor in inputs])
    for output, part in zip(outputs, parts, strict=True):
        fill([output], part)


def all_to_all_single(
    comm: Communicator,
    output: torch.Tensor,
    tensor: torch.Tensor,
    output_rows: list[int],
    input_rows: list[int],
) -> None:
    outputs, inputs = _cut(comm, output, output_rows), _cut(comm, tensor, input_rows)
    parts = comm.all_to_all_v(flat(tensor), [part.numel() for part in inputs])
    for piece, part in zip(outputs, parts, strict=True):
        fill([piece], part)


def _sum_sparse(comm: Communicator, tensor: torch.Tensor, op: int) -> None:
    """For the gradient of a sparse embedding. Each rank adds up all ranks' entries."""
    check_device(tensor)
    if _begin(comm, op, [tensor]) != "sum":
        raise BadArgument("a sparse tensor can only be summed or averaged")
    own = tensor.detach().coalesce()
    _check_alike(
        comm, "the shape and sparse dimensions", (tuple(own.shape), own.sparse_dim())
    )
    entries = int(comm.all_reduce(np.array(own._nnz())))
    indices = own.indices().new_empty(entries, own.sparse_dim())
    values = own.values().new_empty(entries, *own.values().shape[1:])
    for everyone, ours in (indices, own.indices().T), (values, own.values()):
        fill([everyone], np.concatenate(comm.all_gather_v(flat(ours))))
    total = torch.sparse_coo_tensor(indices.T, values, own.shape, check_invariants=True)
    with torch.no_grad():
        tensor.copy_(total.coalesce())


def _begin(comm: Communicator, op: int, tensors: Tensors) -> Op:
    """Starts a reduction, and returns our name for its operator."""
    if op not in _OPS:
        raise BadArgument(f"{ReduceOp.RedOpType(op)} is not supported")
    if op == _AVERAGE:
        if not (tensors[0].is_floating_point() or tensors[0].is_complex()):
            raise BadArgument(f"an average cannot be of {tensors[0].dtype}")
        # It travels as a sum. This makes it a mismatch with a rank that asked for one.
        comm.barrier()
    return _OPS[op]


def _average(comm: Communicator, sums: Tensors, op: int) -> None:
    if op == _AVERAGE:
        # The one mode in which any tensor may be changed in place.
        with torch.inference_mode():
            for tensor in sums:
                tensor.data.div_(comm.world_size)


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
    """For what the ranks must agree on, but is no part of a call."""
    everyones = comm.all_gather_value(ours)
    for rank, theirs in enumerate(everyones):
        if theirs != everyones[0]:
            problem = f"{what} are {everyones[0]} on rank 0 but {theirs} on rank {rank}"
            raise MismatchError(problem, [0, rank])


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
    for rank, part in enumerate(parts):
        if part.numel() != like.numel():
            problem = f"has {part.numel()} elements, not {like.numel()}"
            raise BadArgument(f"the tensor for rank {rank} {problem}")
