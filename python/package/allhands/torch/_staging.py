"""Tensors on a GPU or another accelerator, which travel through pinned host memory."""

import torch

from ._tensors import Tensors, overwrite


def is_needed(tensor: torch.Tensor) -> bool:
    return not (tensor.is_cpu or tensor.is_meta)


class Staging:
    """Host copies of one call's tensors, which are `outputs` and `inputs`.

    The caller's thread makes it, so that the copies are taken in order with its current streams.
    Any thread may then `wait` for them, make the call on them, and `copy_back`.
    """

    def __init__(self, outputs: Tensors, inputs: Tensors) -> None:
        staged = {id(it): it for it in outputs + inputs if is_needed(it)}
        read = set(map(id, inputs))
        copies = {key: _on_host(it, key in read) for key, it in staged.items()}
        self.outputs = [copies.get(id(it), it) for it in outputs]
        self.inputs = [copies.get(id(it), it) for it in inputs]
        self._results = [(it, copies[id(it)]) for it in outputs if id(it) in copies]
        # For outputs too, which earlier kernels may still be reading.
        self._events = [
            torch.accelerator.current_stream(device).record_event()
            for device in {it.device for it in staged.values()}
        ]

    def wait(self) -> None:
        for event in self._events:
            event.synchronize()

    def copy_back(self) -> None:
        """Returns once the results are on their devices, so that every stream sees them."""
        # Streams of their own, as the caller's may have any amount of later work queued.
        devices = {tensor.device for tensor, _ in self._results}
        streams = {device: torch.Stream(device) for device in devices}
        for tensor, copy in self._results:
            with streams[tensor.device]:
                overwrite(tensor, copy, non_blocking=True)
        for stream in streams.values():
            stream.synchronize()


def _on_host(tensor: torch.Tensor, is_read: bool) -> torch.Tensor:
    if tensor.layout != torch.strided:
        return tensor.detach().cpu()
    copy = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu", pin_memory=True)
    return copy.copy_(tensor.detach(), non_blocking=True) if is_read else copy
