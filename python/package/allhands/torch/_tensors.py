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
_DTYPES[torch.bfloat16] = np.dtype([("bfloat16", np.uint16)])
# These can be moved as bytes, but not added up.
BYTE_FLOATS = {it for name, it in vars(torch).items() if name.startswith("float8_")}
_DTYPES |= dict.fromkeys(BYTE_FLOATS, np.dtype(np.uint8))


class BadArgument(Exception):
    """Becomes an `InvalidInputError`."""


class _Memory:
    """Shows NumPy a tensor's memory, and keeps it alive.

    `Tensor.numpy` would do, but it leaves the tensor unable to be resized, for good.
    """

    __slots__ = ("__array_interface__", "_storage")

    def __init__(self, tensor: torch.Tensor, dtype: np.dtype[Any]) -> None:
        self._storage, address = tensor.untyped_storage(), tensor.data_ptr()
        strides, items = None, tensor.numel()
        if not tensor.is_contiguous():
            strides = tuple(step * dtype.itemsize for step in tensor.stride())
            axes = zip(tensor.shape, tensor.stride(), strict=True)
            items = 1 + sum((length - 1) * step for length, step in axes)
        # FSDP, for one, frees the memory of tensors that it goes on holding.
        if (
            address == 0
            or (tensor.storage_offset() + items) * dtype.itemsize
            > self._storage.nbytes()
        ):
            raise BadArgument("the tensor's memory is missing, or has been cut short")
        self.__array_interface__ = {
            "version": 3,
            "data": (address, False),
            "typestr": dtype.str,
            "shape": tensor.shape,
            "strides": strides,
        }


def check_device(tensor: torch.Tensor) -> None:
    if not tensor.is_cpu:
        raise BadArgument(
            f"a tensor must hold values, but this one is on {tensor.device}"
        )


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


def view(tensor: torch.Tensor) -> Array:
    """The tensor's own memory, in whatever layout it has."""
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
    return np.asarray(_Memory(tensor, dtype)).view(dtype)


def flat(tensor: torch.Tensor) -> Array:
    """The tensor's values in order. It is a copy only if the tensor is not contiguous."""
    return view(tensor).ravel()


def joined(tensors: Tensors) -> Array:
    if len(tensors) == 1:
        return flat(tensors[0])
    if len({tensor.dtype for tensor in tensors}) != 1:
        raise BadArgument("the tensors must have one dtype")
    return np.concatenate([*map(flat, tensors)])


def fill(tensors: Tensors, values: Array) -> None:
    """The reverse of `joined`."""
    room = sum(tensor.numel() for tensor in tensors)
    if room != len(values):
        raise BadArgument(f"the output has {room} elements, not {len(values)}")
    for target in map(view, tensors):
        if target.dtype != values.dtype:
            raise BadArgument("the output has another dtype than the input")
        target[...] = values[: target.size].reshape(target.shape)
        values = values[target.size :]


def write_back(tensors: Tensors, values: Array) -> None:
    """After a change to what `joined` returned, in case that was a copy."""
    if len(tensors) > 1 or not tensors[0].is_contiguous():
        fill(tensors, values)
