"""The array that a send or receive transfers for a tensor."""

import numpy as np
import torch

from .._errors import MismatchError
from ._resizing import ResizeGuard
from ._tensors import BYTE_FLOATS, fill, flat, is_used_in_place

# Enough for the name of any dtype.
_LABEL_BYTES = 32


class Payload:
    """The `values` are the tensor's own memory if they can be.

    A message knows nothing of the kinds of `float8`, so their bytes are followed by the dtype's name.
    """

    def __init__(self, tensor: torch.Tensor) -> None:
        self._tensor, self.guard = tensor, ResizeGuard([tensor])
        # A transfer that nobody waits for goes on, and holds the array until it has ended.
        self.values = flat(tensor, self.guard)
        self._is_labelled = tensor.dtype in BYTE_FLOATS
        if self._is_labelled:
            label = str(tensor.dtype).encode().ljust(_LABEL_BYTES)
            self.values = np.concatenate([self.values, np.frombuffer(label, np.uint8)])

    def deliver(self, source: int, receiver: int) -> None:
        """Puts the values that have been received into the tensor."""
        tensor, values = self._tensor, self.values
        if self._is_labelled:
            sent = values[-_LABEL_BYTES:].tobytes().decode(errors="replace").rstrip()
            if sent != str(tensor.dtype):
                problem = f"rank {source} sent {sent}, but rank {receiver} expected {tensor.dtype}"
                raise MismatchError(problem, sorted({source, receiver}))
            fill([tensor], values[:-_LABEL_BYTES])
        elif not is_used_in_place(tensor):
            fill([tensor], values)
