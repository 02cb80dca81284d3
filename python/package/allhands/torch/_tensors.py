"""Tensors as NumPy arrays that share their memory."""

from typing import Any, TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray
from torch.distributed._functional_collectives import AsyncCollectiveTensor

Array: TypeAlias = NDArray[Any]
Tensors: TypeAlias = list[torch.Tensor]

_NAMES_IN_COMMON = """
    bool int8 int16 int32 int64 uint8 uint16 uint32 uint64
    float16 float32 float64 complex64 complex128
"""
_DTYPES = {getattr(torch, name): np.dtype(name) for name in _NAMES_IN_COMMON.split()}
_DTYPES[torch.bfloat16] = np.dtype([("bfloat16", np.uint16)], align=True)
# These can be moved as bytes, but not added up.
BYTE_FLOATS = {it for name, it in vars(torch).items() if name.startswith("float8_")}
_DTYPES |= dict.fromkeys(BYTE_FLOATS, np.dtype(np.uint8))
_TYPE_STRINGS = {theirs: ours.str for theirs, ours in _DTYPES.items()}
_NO_MEMORY = "the tensor's memory is missing, or has been cut short"


class BadArgument(Exception):
    """Becomes an `InvalidInputError`."""


class _Memory:
    """Shows NumPy a tensor's memory, and keeps it alive.

    `Tensor.numpy` would do, but it leaves the tensor unable to be resized, for good.
    """

    __slots__ = ("__array_interface__", "_kept")

    def __init__(self, interface: dict[str, object], *kept: object) -> None:
        self.__array_interface__, self._kept = interface, kept


def check_memory(tensor: torch.Tensor) -> None:
    """FSDP, for one, frees the memory of tensors that it goes on holding."""
    items = tensor.numel()
    if not tensor.is_contiguous():
        axes = zip(tensor.shape, tensor.stride(), strict=True)
        items = 1 + sum((length - 1) * step for length, step in axes)
    end = (tensor.storage_offset() + items) * tensor.element_size()
    if items and end > tensor.untyped_storage().nbytes():
        raise BadArgument(_NO_MEMORY)


def check_device(tensor: torch.Tensor) -> None:
    if not tensor.is_cpu:
        raise BadArgument(
            f"a tensor must hold values, but this one is on {tensor.device}"
        )


def are_plain(tensors: Tensors) -> bool:
    """Whether they are all in host memory, and none is of a subclass."""
    # `all` with a generator takes several times as long.
    for tensor in tensors:
        if type(tensor) is not torch.Tensor or not tensor.is_cpu:
            return False
    return True


def unwrapped(tensor: torch.Tensor) -> torch.Tensor:
    """A plain tensor with the memory of one that may be of a subclass."""
    kind = type(tensor)
    if kind in (torch.Tensor, torch.nn.Parameter):
        return tensor
    if isinstance(tensor, AsyncCollectiveTensor):
        return unwrapped(tensor.trigger_wait())
    if kind.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        raise BadArgument(
            f"a {kind.__name__} does not keep its values as a plain tensor does; "
            "pass the plain tensor inside it, such as a DTensor's to_local()"
        )
    with torch._C.DisableTorchFunctionSubclass():
        return tensor.detach()


def overwrite(
    tensor: torch.Tensor, values: torch.Tensor, non_blocking: bool = False
) -> None:
    """From any thread, whichever mode the tensor was made in."""
    with torch.inference_mode(tensor.is_inference()), torch.no_grad():
        tensor.copy_(values, non_blocking)


def view(tensor: torch.Tensor, kept: object = None) -> Array:
    """The tensor's own memory, in whatever layout it has. The array keeps `kept` alive."""
    check_device(tensor)
    dtype = _DTYPES.get(tensor.dtype)
    if dtype is None:
        raise BadArgument(f"{tensor.dtype} is not supported")
    if tensor.layout != torch.strided:
        raise BadArgument(f"this call needs a dense tensor, not {tensor.layout}")
    if tensor.is_conj() or tensor.is_neg():
        raise BadArgument("the tensor needs resolve_conj() or resolve_neg() first")
    if tensor.numel() == 0:
        return np.empty(tuple(tensor.shape), dtype)
    if (address := tensor.data_ptr()) == 0:
        raise BadArgument(_NO_MEMORY)
    check_memory(tensor)
    interface = {
        "version": 3,
        "data": (address, False),
        "typestr": _TYPE_STRINGS[tensor.dtype],
        "shape": tensor.shape,
    }
    if not tensor.is_contiguous():
        interface["strides"] = tuple(step * dtype.itemsize for step in tensor.stride())
    values = np.asarray(_Memory(interface, tensor.untyped_storage(), kept))
    return values if values.dtype is dtype else values.view(dtype)


def is_used_in_place(tensor: torch.Tensor) -> bool:
    """Weights that are mapped from a file, as safetensors does, may lie at any address."""
    return tensor.is_contiguous() and tensor.data_ptr() % tensor.element_size() == 0


def flat(tensor: torch.Tensor, kept: object = None) -> Array:
    """The tensor's values in order. It is a copy unless the tensor `is_used_in_place`."""
    values = view(tensor, kept)
    return values.ravel() if is_used_in_place(tensor) else values.flatten()


def joined(tensors: Tensors) -> Array:
    check_one_dtype(tensors)
    return (
        flat(tensors[0]) if len(tensors) == 1 else np.concatenate([*map(flat, tensors)])
    )


def check_one_dtype(tensors: Tensors) -> None:
    if len(tensors) > 1 and len({tensor.dtype for tensor in tensors}) > 1:
        raise BadArgument("the tensors must have one dtype")


def check_room(outputs: Tensors, length: int) -> None:
    if (room := sum(tensor.numel() for tensor in outputs)) != length:
        raise BadArgument(f"the output has {room} elements, not {length}")


def flat_and_apart(
    outputs: Tensors, inputs: Tensors, reads_outputs: bool, reduces: bool
) -> tuple[list[Array], list[int]]:
    """All of them as flat arrays, of which none overlaps an output, and which outputs are copies.

    It is usual for an input to be this rank's part of the output, or the reverse. The smaller is copied.
    A call that only moves data can use a tensor that is not aligned.
    """
    arrays, copied, spans = [], [], []
    for index, tensor in enumerate(outputs + inputs):
        values = view(tensor)
        if is_used_in_place(tensor) if reduces else tensor.is_contiguous():
            arrays.append(values.ravel())
            if values.size:
                spans.append((tensor.data_ptr(), -values.nbytes, index))
        else:
            is_read = reads_outputs or index >= len(outputs)
            arrays.append(
                values.flatten() if is_read else np.empty(values.size, values.dtype)
            )
            copied.append(index)
    end_of_written = end_of_used = 0
    for start, negated_size, index in sorted(spans):
        is_output = index < len(outputs)
        if start < (end_of_used if is_output else end_of_written):
            arrays[index] = arrays[index].copy()
            copied.append(index)
        else:
            end_of_used = max(end_of_used, start - negated_size)
            end_of_written = end_of_used if is_output else end_of_written
    return arrays, [index for index in sorted(copied) if index < len(outputs)]


def fill(tensors: Tensors, values: Array) -> None:
    """The reverse of `joined`."""
    check_room(tensors, len(values))
    for target in map(view, tensors):
        if target.dtype != values.dtype:
            raise BadArgument("the output has another dtype than the input")
        target[...] = values[: target.size].reshape(target.shape)
        values = values[target.size :]
