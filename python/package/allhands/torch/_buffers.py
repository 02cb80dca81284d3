"""Makes a model's buffers, such as batch normalisation's statistics, change once in each whole step.

A forward pass changes them, before anyone knows whether the step will succeed. And each rank changes them
differently, as often as it has micro-batches. So every micro-batch starts from the step's old buffers,
and the buffers that the batch's first micro-batch has left become the new ones on every rank.
"""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
import torch.distributed as dist
from torch import nn

# The size in which `DistributedDataParallel` broadcasts buffers.
_BYTES_PER_BROADCAST = 250 * 2**20


class Buffers:
    """The buffers of a model's state dictionary. Others are caches, which may differ between ranks."""

    def __init__(self, model: nn.Module) -> None:
        # By name, since a forward pass may replace a buffer with another tensor.
        self._places = [
            (module._buffers, name)
            for module in model.modules()
            for name, _ in module.named_buffers(recurse=False)
            if name not in module._non_persistent_buffers_set
        ]

    @contextmanager
    def step(self, passes: int) -> Iterator[Iterator[int]]:
        """Gives the numbers of a step's passes. If the block fails, the old buffers are put back."""
        before = self._copy()
        try:
            yield self._passes(passes, before)
        except BaseException:
            self._restore(before)
            raise

    def _passes(self, count: int, before: list[torch.Tensor]) -> Iterator[int]:
        yield 0
        if count > 1:
            after_first = self._copy()
            for number in range(1, count):
                self._restore(before)
                yield number
            self._restore(after_first)
        # Rank 0 always has the first micro-batch.
        if before and (group := dist.group.WORLD):
            dist._broadcast_coalesced(group, self._tensors(), _BYTES_PER_BROADCAST, 0)

    def _copy(self) -> list[torch.Tensor]:
        return [it.clone() for it in self._tensors()]

    def _restore(self, copies: list[torch.Tensor]) -> None:
        for tensor, saved in zip(self._tensors(), copies):
            tensor.copy_(saved)

    def _tensors(self) -> list[torch.Tensor]:
        found = (buffers[name] for buffers, name in self._places)
        return [it.data for it in found if it is not None]
