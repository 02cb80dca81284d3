"""Training in which every rank holds the whole model and optimizer."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from .._drift import Summaries, sampled
from .._errors import InvalidInputError
from .._loop import Folder, Value
from .._replicated import Replicated
from .._sampler import Sampler
from . import _recovery, _state, _state_copy
from ._state import Scheduler, Stateful, load_state, state_of
from ._steps import Load, Steps


class Training(Steps, Replicated):
    """Trains under `DistributedDataParallel`, and goes on when ranks are lost or added.

    Pass the `network` itself. In each new group, `wrap(network)` wraps it again, so that is the
    place for DDP's options, its hooks and `torch.compile`.

    With a `sampler`, every rank must be able to read every sample. `load` turns an iterable of
    lists of indices into an iterable of batches, as `DataLoader(dataset, batch_sampler=...)` does.
    Without a sampler, each rank trains on data of its own.

    Each step clips the gradients to `max_grad_norm`, and steps the `optimizer` and the
    `scheduler`, through the `scaler` if there is one. `state` names any other objects that all
    ranks must hold alike. They need the methods `state_dict` and `load_state_dict`.

    `checkpoints` is a folder. The training resumes from the newest checkpoint in it, and saves one
    every `checkpoint_every` steps, which is 500 by default, and at the end.
    """

    __module__ = "allhands.torch"
    _KIND = "allhands.torch.Training"

    def __init__(
        self,
        network: nn.Module,
        optimizer: Optimizer,
        sampler: Sampler | None = None,
        *,
        scheduler: Scheduler | None = None,
        wrap: Callable[[nn.Module], Any] | None = None,
        load: Load | None = None,
        max_grad_norm: float | None = None,
        scaler: torch.GradScaler | None = None,
        state: Mapping[str, Stateful] | None = None,
        checkpoints: Folder | None = None,
        checkpoint_every: int | None = None,
    ) -> None:
        super().__init__(
            sampler, load, max_grad_norm, scaler, state, checkpoints, checkpoint_every
        )
        if any(isinstance(it, DistributedDataParallel) for it in network.modules()):
            raise InvalidInputError(
                "pass the network itself, and wrap it in the function `wrap`"
            )
        has_shards = any(hasattr(it, "device_mesh") for it in network.parameters())
        if has_shards or hasattr(optimizer, "consolidate_state_dict"):
            raise InvalidInputError(
                "a lost rank takes its shards with it, so this needs ShardedTraining"
            )
        self._network, self._wrap = network, wrap or _wrap
        self.model, self.optimizer, self.scheduler = network, optimizer, scheduler

    def _admit(self) -> bool:
        return _recovery.admit()

    def _prepare(self) -> None:
        # This frees the old wrapper's buckets, which take as much memory as the weights.
        self.model, self._ddp = self._network, None
        self._network.zero_grad()
        self.model = self._wrap(self._network)
        super()._prepare()
        if not self._ddp:
            raise InvalidInputError("wrap must return a DistributedDataParallel")

    def _summaries(self) -> Summaries:
        flat = (
            (name, it.detach().flatten())
            for name, it in self._network.named_parameters()
        )
        return {
            name: (it.abs().float().sum().item(), it[sampled(len(it))].tolist())
            for name, it in flat
        }

    def _broadcast(self, value: Value) -> Value:
        values = [value]
        dist.broadcast_object_list(values, 0)
        return values[0]

    def _copy_state(self, source: int, has_state: bool) -> None:
        if self.rank == source:
            _state_copy.send(state_of(self._parts(), self.optimizer))
        elif state := _state_copy.receive(source, not has_state):
            load_state(self._parts(), self.optimizer, state)

    def _write(self, folder: Path) -> None:
        _state.write(folder, state_of(self._parts(), self.optimizer))

    def _read(self, folder: Path) -> None:
        load_state(self._parts(), self.optimizer, _state.read(folder))

    def _parts(self) -> dict[str, Stateful]:
        return {
            "model": self._network,
            "optimizer": self.optimizer,
            **self._statefuls(),
        }


def _wrap(network: nn.Module) -> nn.Module:
    # All ranks have the same weights by now, so DDP need not send them again.
    return DistributedDataParallel(network, init_sync=False)
