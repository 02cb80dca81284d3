"""A communication hook for `DistributedDataParallel` that compresses gradients."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from .._communicator import Communicator
from .._compressor import (
    STATE_FORMAT,
    Compression,
    Compressor,
    check_compression,
    check_format,
)
from .._errors import InvalidInputError, UnsupportedError
from ._group import Group
from ._tensors import Tensors, flat

# The number and the length of each parameter in a bucket.
_Layout = tuple[tuple[int, int], ...]


class CompressionState:
    """What `compress_hook` keeps: the format, and each parameter's residual on this rank.

    `process_group` is DDP's, if that is not the default group.
    """

    __module__ = "allhands.torch"

    def __init__(
        self, compression: Compression, process_group: dist.ProcessGroup | None = None
    ) -> None:
        check_compression(compression)
        self._compression, self.process_group = compression, process_group
        # By the order in which DDP first shows them, which is the same in every run.
        self._numbers: dict[torch.Tensor, int] = {}
        self._compressors: dict[_Layout, Compressor] = {}
        # DDP rearranges its buckets after the first step, so residuals move between them.
        self._unplaced: dict[int, torch.Tensor] = {}

    def state_dict(self) -> dict[str, Any]:
        """For a checkpoint, between two steps. Each rank's is different."""
        residuals = dict(self._unplaced)
        for layout, compressor in self._compressors.items():
            residuals |= _by_parameter(layout, compressor)
        copies = {str(number): it.clone() for number, it in sorted(residuals.items())}
        return {
            "format": STATE_FORMAT,
            "compression": self._compression,
            "residuals": copies,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Goes on from a state that was saved for the same model and DDP options."""
        check_format(state)
        self._compression, self._compressors = state["compression"], {}
        self._unplaced = {int(key): it.cpu() for key, it in state["residuals"].items()}

    def __reduce__(
        self,
    ) -> tuple[Callable[..., Any], tuple[Compression], dict[str, Any]]:
        """A process group cannot be pickled, so a copy uses the default one."""
        return type(self), (self._compression,), self.state_dict()

    __setstate__ = load_state_dict

    def _compressor(self, parameters: Tensors) -> Compressor:
        numbers = self._numbers
        layout = tuple(
            (numbers.setdefault(it, len(numbers)), it.numel()) for it in parameters
        )
        if layout not in self._compressors:
            for old in [it for it in self._compressors if set(it) & set(layout)]:
                self._unplaced |= _by_parameter(old, self._compressors.pop(old))
            compressor = self._compressors[layout] = Compressor(self._compression)
            compressor._residual = np.zeros(sum(it for _, it in layout), np.float32)
            for number, residual in _by_parameter(layout, compressor).items():
                saved = self._unplaced.pop(number, residual)
                if saved.shape != residual.shape:
                    raise InvalidInputError("the saved state is that of another model")
                residual.copy_(saved)
        return self._compressors[layout]


def _by_parameter(layout: _Layout, compressor: Compressor) -> dict[int, torch.Tensor]:
    parts = torch.from_numpy(compressor._residual).split([it for _, it in layout])
    return {number: part for (number, _), part in zip(layout, parts, strict=True)}


def all_reduce_compressed(
    comm: Communicator, tensors: Tensors, _: Tensors, compressor: Compressor
) -> None:
    comm.all_reduce(flat(tensors[0]), "average", compression=compressor)


def compress_hook(
    state: CompressionState, bucket: dist.GradBucket
) -> torch.futures.Future[torch.Tensor]:
    """Averages a bucket of gradients. Those that are not dense `float32` travel exactly.

    model.register_comm_hook(CompressionState("int8"), compress_hook)
    """
    group, gradients = state.process_group or dist.group.WORLD, bucket.buffer()
    if not isinstance(group, Group):
        raise UnsupportedError("compress_hook needs a group of the allhands backend")
    if gradients.dtype == torch.float32 and not gradients.is_sparse:
        compressor = state._compressor(bucket.parameters())
        work = group.member.call(
            all_reduce_compressed, True, [gradients], [gradients], (compressor,)
        )
    else:
        work = group.allreduce([gradients.div_(group.size())])
    return work.get_future().then(lambda done: done.value()[0])
