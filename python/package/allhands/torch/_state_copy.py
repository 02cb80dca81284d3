"""Broadcasts a state dictionary of any size. Its tensors are sent from where they lie, and not pickled."""

import io
import pickle
from typing import Any

import torch
import torch.distributed as dist


class _Pickler(pickle.Pickler):
    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.tensors: list[torch.Tensor] = []

    def persistent_id(self, value: Any) -> int | None:
        is_dense = type(value) is torch.Tensor and value.layout == torch.strided
        if not is_dense or value.is_quantized:
            return None
        self.tensors.append(value.detach())
        return len(self.tensors) - 1


class _Unpickler(pickle.Unpickler):
    def __init__(self, outline: bytes, tensors: list[torch.Tensor]) -> None:
        super().__init__(io.BytesIO(outline))
        self._tensors = tensors

    def persistent_load(self, number: int) -> torch.Tensor:
        return self._tensors[number]


def send(state: object) -> None:
    pickler = _Pickler(outline := io.BytesIO())
    pickler.dump(state)
    # Tensors keep their order in memory, such as `channels_last`, since a fused optimizer assumes that its
    # state has the same order as the parameter.
    forms = [torch.empty_like(it, device="meta") for it in pickler.tensors]
    layout = [(it.shape, it.stride(), it.dtype) for it in forms]
    dist.broadcast_object_list([(outline.getvalue(), layout)], dist.get_rank())
    for tensor, form in zip(pickler.tensors, forms):
        if not (tensor.is_cpu and tensor.stride() == form.stride()):
            tensor = torch.empty_like(form, device="cpu").copy_(tensor)
        dist.broadcast(_bytes_of(tensor), dist.get_rank())


def receive(source: int, is_wanted: bool) -> Any:
    """Gives a new state in host memory. A rank that does not want it holds one tensor at a time."""
    header: list[Any] = [None]
    dist.broadcast_object_list(header, source)
    (outline, layout), tensors = header[0], []
    for shape, strides, dtype in layout:
        tensor = torch.empty_strided(shape, strides, dtype=dtype, device="cpu")
        dist.broadcast(_bytes_of(tensor), source)
        if is_wanted:
            tensors.append(tensor)
    return _Unpickler(outline, tensors).load() if is_wanted else None


def _bytes_of(tensor: torch.Tensor) -> torch.Tensor:
    # With `data`, autograd does not count the broadcast as a change to the tensor.
    return tensor.data.as_strided([tensor.numel()], [1]).view(torch.uint8)
