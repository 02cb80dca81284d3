"""Training in which each rank holds a part of the model or of the optimizer.

A lost rank takes its part with it, so each new group builds the model afresh and loads a checkpoint.
"""

import copy
import gc
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch.utils._pytree import tree_leaves

from .._checkpoints import Checkpoints
from .._errors import InvalidInputError
from .._loop import Folder, Standing
from .._sampler import Sampler
from . import _recovery, _state
from ._state import Frozen, Stateful, check_names, check_optimizer, load_state, state_of
from ._steps import Load, Steps


class ShardedTraining(Steps):
    """Trains under FSDP2 or with a `ZeroRedundancyOptimizer`, and goes on when ranks are lost or added.

    `build()` makes the model, shards it over all ranks, and returns `(model, optimizer)` or
    `(model, optimizer, scheduler)`. It is called again in each new group.

    After a failure, the training goes back to the last complete checkpoint. `checkpoints` must
    therefore be a folder that all ranks share. Before newcomers are admitted, a checkpoint is
    saved, so that no step is repeated. The other arguments are those of `Training`.
    """

    __module__ = "allhands.torch"
    _KIND = "allhands.torch.ShardedTraining"
    _checkpoints: Checkpoints

    def __init__(
        self,
        build: Callable[[], tuple[Any, ...]],
        sampler: Sampler | None = None,
        *,
        checkpoints: Folder,
        checkpoint_every: int | None = None,
        load: Load | None = None,
        max_grad_norm: float | None = None,
        scaler: torch.GradScaler | None = None,
        state: Mapping[str, Stateful] | None = None,
    ) -> None:
        super().__init__(
            sampler, load, max_grad_norm, scaler, state, checkpoints, checkpoint_every
        )
        if not self._checkpoints:
            raise InvalidInputError("sharded training needs a folder for checkpoints")
        states = {name: it.state_dict() for name, it in self._others.items()}
        if any(hasattr(it, "device_mesh") for it in tree_leaves(states)):
            raise InvalidInputError(
                "state cannot hold shards, so make them part of the model that build returns"
            )
        self._build, self._saved_step = build, 0
        # `run` does this too, but that is too late for the copy of the sampler's state below.
        self._sampler._native.widen(self.world_size)
        # The training goes back to this state if a failure comes before the first checkpoint.
        self._start = copy.deepcopy((self._progress(), states))
        self._building_seed = self._sampler.state_dict()["seed"]

    def _restore(self) -> None:
        ours = Standing(
            self._is_current, self._checkpoints.newest(), True, self._settings(), {}
        )
        standings = self._standings(ours)
        self._check_settings(standings, 0)
        self._saved_step = max(it.step for it in standings)
        if not standings[0].is_current:
            # Otherwise a folder that is not shared would be noticed only at the first checkpoint.
            probe = self._begin_checkpoint(0)
            if self.rank == 0:
                probe.rmdir()
        self._rebuild()
        if self._saved_step:
            self._resume(self._checkpoints, self._saved_step, logs=self.rank == 0)
        else:
            progress, states = copy.deepcopy(self._start)
            for name, state in states.items():
                self._others[name].load_state_dict(state)
            # Rank 0's sampler tells a newcomer how many micro-batches the job began with.
            self._take_progress(self._gather(progress)[0])
            self._start = copy.deepcopy(self._progress()), self._start[1]
        if not any(it.is_current for it in standings):
            self._results.pop("is_stopped", None)
        self._is_current = True

    def _rebuild(self) -> None:
        # The old model goes first, since two may not fit. FSDP's objects refer to each other in circles.
        for name in (
            "model",
            "optimizer",
            "scheduler",
            "_ddp",
            "_buffers",
            "_frozen",
            "_fsdp",
        ):
            vars(self).pop(name, None)
        gc.collect()
        # After an update that failed halfway, the scaler would assume that it had unscaled the gradients.
        getattr(self._scaler, "_per_optimizer_states", {}).clear()
        self._is_finished = False
        # Each rank keeps a shard of the weights that it has drawn, so all must draw the same. Later draws,
        # such as those of a rank's own data, must again follow from the seed that the program gave it.
        own_seed = torch.randint(2**62, (), device="cpu").item()
        torch.manual_seed(self._building_seed)
        built = self._build()
        torch.manual_seed(own_seed)
        if not (isinstance(built, tuple) and len(built) in (2, 3)):
            raise InvalidInputError(
                "build must return (model, optimizer) or (model, optimizer, scheduler)"
            )
        self.model, self.optimizer = built[:2]
        self.scheduler = built[2] if len(built) == 3 else None
        self._frozen_when_built = Frozen(self.model).state_dict()

    def _prepare(self) -> None:
        # FSDP takes a while to import, so only a sharded training imports it.
        from torch.distributed.fsdp import FSDPModule

        super()._prepare()
        if self._ddp and self._frozen.state_dict() != self._frozen_when_built:
            raise InvalidInputError(
                "other parameters are frozen than when build made the DistributedDataParallel, "
                "which cannot follow such a change"
            )
        self._fsdp: list[Any] = [
            it for it in self.model.modules() if isinstance(it, FSDPModule)
        ]
        for name, parameter in self.model.named_parameters():
            if parameter.requires_grad and not self._is_data_parallel(parameter):
                raise InvalidInputError(
                    f"the gradient of {name} would not be averaged over all ranks: the model "
                    "must be under fully_shard or DistributedDataParallel, and not tensor-parallel"
                )

    def _is_data_parallel(self, parameter: Any) -> bool:
        if not hasattr(parameter, "device_mesh"):
            return bool(self._ddp)
        # In a mesh of two dimensions, the outer dimension must hold copies, as in hybrid sharding.
        outer = [it.is_replicate() for it in parameter.placements[:-1]]
        is_whole = parameter.device_mesh.size() == self.world_size
        return is_whole and outer in ([], [True]) and bool(self._fsdp)

    @contextmanager
    def _between_steps(self) -> Iterator[None]:
        """Shards each FSDP module again after a forward pass of the caller's.

        FSDP would otherwise leave gathered copies of the root's parameters in the model. A change to
        such a copy, such as unfreezing it, would be lost.
        """
        with super()._between_steps(), ExitStack() as hooks:
            for module in self._fsdp:
                hooks.enter_context(module.register_forward_hook(_reshard))
            yield

    def _compute(self) -> Callable[[], object]:
        # A sharded update makes collectives, so it runs here, where a failure is recovered from. An
        # update that fails halfway does no harm, since the next group loads a checkpoint.
        update = super()._compute()
        update()
        return lambda: None

    def _admit(self) -> bool:
        if not _recovery.has_newcomers():
            return False
        self._save()
        return _recovery.admit()

    def _save(self) -> None:
        if self.step > self._saved_step:
            self._write(partial := self._begin_checkpoint(self.step))
            if self.rank == 0:
                self._checkpoints.complete(partial, self.step, self._progress())
            # No rank counts the training as finished until its last checkpoint is complete.
            dist.barrier()
            self._saved_step = self.step

    def _begin_checkpoint(self, step: int) -> Path:
        name = self._checkpoints.begin(step).name if self.rank == 0 else ""
        partial = self._checkpoints.path(step).with_name(self._gather(name)[0])
        sees = self._gather(partial.is_dir())
        if blind := [rank for rank, is_seen in enumerate(sees) if not is_seen]:
            raise InvalidInputError(
                f"all ranks must share the folder {partial.parent}, but rank {blind[0]} "
                "does not see what rank 0 has written there",
                blind,
            )
        return partial

    def _write(self, folder: Path) -> None:
        from . import _shard_files

        shards = self._shards()
        stepped = {
            name for names in self._gather([*shards["optimizer"]]) for name in names
        }
        _shard_files.write(folder, shards)
        if self.rank == 0:
            groups = self.optimizer.param_groups
            rest = {
                "parts": state_of(self._statefuls(), self._local_optimizer),
                "param_groups": [it | {"params": None} for it in groups],
                "names": list(shards["model"]),
                "stepped": sorted(stepped),
                "checksum": _shard_files.checksum(folder),
            }
            _state.write(folder, rest)

    def _read(self, folder: Path) -> None:
        from . import _shard_files

        rest = _state.read(folder)
        check_names("the model", self.model.state_dict(), rest["names"])
        check_optimizer(self._local_optimizer, rest["parts"])
        self._create_optimizer_state(set(rest["stepped"]))
        _shard_files.read(folder, shards := self._shards(), rest["checksum"])
        self.model.load_state_dict(shards["model"])
        for group, saved in zip(
            self.optimizer.param_groups, rest["param_groups"], strict=True
        ):
            group.update(saved, params=group["params"])
        load_state(self._statefuls(), self._local_optimizer, rest["parts"])

    @property
    def _local_optimizer(self) -> Any:
        """A `ZeroRedundancyOptimizer` keeps this rank's state in an optimizer of its own."""
        return getattr(self.optimizer, "optim", self.optimizer)

    def _shards(self) -> dict[str, Any]:
        states, parameters = self._local_optimizer.state, self.model.named_parameters()
        return {
            "model": self.model.state_dict(),
            "optimizer": {
                name: states[it] for name, it in parameters if states.get(it)
            },
        }

    def _create_optimizer_state(self, names: set[str]) -> None:
        """A checkpoint is loaded into tensors that exist, and an optimizer makes its tensors in a step."""
        for name, parameter in self.model.named_parameters():
            if name in names:
                parameter.grad = torch.zeros_like(parameter)
        self._local_optimizer.step()
        self.model.zero_grad()


def _reshard(module: Any, *_: object) -> None:
    module.reshard()
