"""Tensors on a GPU or another accelerator, which travel through pinned host memory."""

import torch

from ._streams import copying
from ._tensors import Tensors, check_memory, overwrite


def is_needed(tensor: torch.Tensor) -> bool:
    return not (tensor.is_cpu or tensor.is_meta)


class Staging:
    """Moves one call's tensors to host memory and back, and keeps them alive until then.

    The caller's thread makes it, so that it marks the call's place in the caller's current streams.
    Any thread may then `copy_in`, make the call on the copies, and `copy_back`.
    """

    def __init__(self, outputs: Tensors, inputs: Tensors) -> None:
        self._outputs, self._inputs = outputs, inputs
        self._staged = {id(it): it for it in outputs + inputs if is_needed(it)}
        self._copies: dict[int, torch.Tensor] = {}
        # For outputs too, which earlier kernels may still be reading.
        devices = {it.device for it in self._staged.values()}
        self._streams = {it: torch.accelerator.current_stream(it) for it in devices}
        self._events = {it: self._streams[it].record_event() for it in devices}

    def make_device_current(self) -> None:
        """For a thread of our own, which starts on GPU 0.

        A future's callbacks would run there. PyTorch 2.13 would also make a CUDA context there whenever
        the thread recorded or freed an event.
        """
        torch.accelerator.set_device_index(next(iter(self._events)).index)

    def copy_in(self) -> tuple[Tensors, Tensors]:
        """Returns the outputs and the inputs in host memory.

        It is for when the call's turn has come, since an earlier call may write one of these inputs.
        """
        read, copies = set(map(id, self._inputs)), self._copies
        for device, event in self._events.items():
            with copying(device, event):
                for key, tensor in self._staged.items():
                    if tensor.device == device:
                        copies[key] = _on_host(tensor, key in read)
        return (
            [copies.get(id(it), it) for it in self._outputs],
            [copies.get(id(it), it) for it in self._inputs],
        )

    def copy_back(self) -> None:
        """Returns once the results are on their devices, so that every stream sees them."""
        for device, event in self._events.items():
            if results := [it for it in self._outputs if it.device == device]:
                with copying(device, event):
                    for tensor in results:
                        self._write(tensor)

    def _write(self, tensor: torch.Tensor) -> None:
        if tensor.layout == torch.strided:
            check_memory(tensor)
        overwrite(tensor, self._copies[id(tensor)], non_blocking=True)
        if tensor.is_sparse:
            # Its new entries were allocated for our stream, but the caller's will use them.
            for entries in tensor._indices(), tensor._values():
                entries.record_stream(self._streams[tensor.device])


def _on_host(tensor: torch.Tensor, is_read: bool) -> torch.Tensor:
    if tensor.layout != torch.strided:
        return tensor.detach().cpu()
    check_memory(tensor)
    copy = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu", pin_memory=True)
    return copy.copy_(tensor.detach(), non_blocking=True) if is_read else copy
