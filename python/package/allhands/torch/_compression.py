"""A communication hook for `DistributedDataParallel` that compresses gradients."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch.multiprocessing.reductions import StorageWeakRef

from .._communicator import Communicator
from .._compressor import STATE_FORMAT, Compression, check_compression, check_format
from .._errors import UnsupportedError
from . import _collectives
from ._group import Group
from ._residuals import Layout, Residuals
from ._tensors import Tensors, flat

# It changes whenever a parameter's gradient is replaced or written to.
_Version = tuple[StorageWeakRef, int] | None


class CompressionState:
    """What `compress_hook` keeps: the format, and each parameter's residual on this rank.

    `process_group` is DDP's, if that is not the default group.
    """

    __module__ = "allhands.torch"

    def __init__(
        self, compression: Compression, process_group: dist.ProcessGroup | None = None
    ) -> None:
        check_compression(compression)
        self._residuals, self.process_group = Residuals(compression, {}), process_group
        # By the order in which DDP first shows them, which is the same in every run.
        self._numbers: dict[torch.Tensor, int] = {}
        # Of each parameter's gradient, as the last backward pass ended.
        self._versions: dict[int, _Version] = {}

    def state_dict(self) -> dict[str, Any]:
        """For a checkpoint, between two steps. Each rank's is different."""
        residuals = sorted(self._residuals.of_parameter.items())
        return {
            "format": STATE_FORMAT,
            "compression": self._residuals.compression,
            "residuals": {
                str(key): torch.from_numpy(it.copy()) for key, it in residuals
            },
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Goes on from a state that was saved for the same model and DDP options."""
        check_format(state)
        saved = {
            int(key): flat(it.cpu()).copy() for key, it in state["residuals"].items()
        }
        self._residuals = Residuals(state["compression"], saved)

    def __reduce__(
        self,
    ) -> tuple[Callable[..., Any], tuple[Compression], dict[str, Any]]:
        """A process group cannot be pickled, so a copy uses the default one."""
        return type(self), (self._residuals.compression,), self.state_dict()

    __setstate__ = load_state_dict

    def _describe(self, parameters: Tensors) -> tuple[Layout, set[int]]:
        """A bucket's layout, and its parameters whose gradients this step has not written."""
        layout, untouched = [], set()
        for parameter in parameters:
            number = self._numbers.setdefault(parameter, len(self._numbers))
            layout.append((number, parameter.numel()))
            if (version := _version(parameter)) and version == self._versions.get(
                number
            ):
                untouched.add(number)
            self._versions[number] = version
        return tuple(layout), untouched

    def _end_backward(self) -> None:
        """DDP has now written the gradient of every parameter that some rank has used."""
        before = self._versions
        self._versions = {number: _version(it) for it, number in self._numbers.items()}
        self._residuals.put_back(
            {it for it, _ in before.items() & self._versions.items()}
        )


def _version(parameter: torch.Tensor) -> _Version:
    gradient = parameter.grad
    if gradient is None:
        return None
    return StorageWeakRef(gradient.untyped_storage()), gradient._version


def all_reduce_compressed(
    comm: Communicator,
    tensors: Tensors,
    _: Tensors,
    residuals: Residuals,
    is_last: bool,
    layout: Layout,
    untouched: set[int],
) -> None:
    is_finite = residuals.average(comm, flat(tensors[0]), layout, untouched)
    residuals.end_bucket(is_finite, is_last)


def all_reduce(
    comm: Communicator,
    tensors: Tensors,
    _: Tensors,
    residuals: Residuals,
    is_last: bool,
) -> None:
    _collectives.all_reduce(comm, tensors, tensors, dist.ReduceOp.SUM.value)
    values = tensors[0]._values() if tensors[0].is_sparse else tensors[0]
    extremes = values.aminmax() if values.numel() else ()
    residuals.end_bucket(all(it.isfinite() for it in extremes), is_last)


def compress_hook(
    state: CompressionState, bucket: dist.GradBucket
) -> torch.futures.Future[torch.Tensor]:
    """Averages a bucket of gradients. Those that are not dense `float32` travel exactly.

    model.register_comm_hook(CompressionState("int8"), compress_hook)
    """
    group, gradients = state.process_group or dist.group.WORLD, bucket.buffer()
    if not isinstance(group, Group):
        raise UnsupportedError("compress_hook needs a group of the allhands backend")
    parameters, arguments = bucket.parameters(), (state._residuals, bucket.is_last())
    # DDP shows complex gradients as pairs of floats.
    is_real = not any(it.is_complex() for it in parameters)
    tensors, call = [gradients], group.member.call
    if gradients.dtype == torch.float32 and is_real and not gradients.is_sparse:
        described = state._describe(parameters)
        work = call(
            all_reduce_compressed, True, tensors, tensors, arguments + described
        )
    else:
        gradients.div_(group.size())
        work = call(all_reduce, True, tensors, tensors, arguments)
    # Under `Join`, a rank that has no data left calls the hook outside any backward pass.
    if bucket.is_last() and torch._C._current_graph_task_id() != -1:
        # Queued by a callback, it runs after the callback in which DDP writes the gradients.
        queue = torch.autograd.Variable._execution_engine.queue_callback
        queue(lambda: queue(state._end_backward))
    return work.get_future().then(lambda done: done.value()[0])
