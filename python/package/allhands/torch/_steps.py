"""One step of training, for a replicated model and for a sharded one."""

import copy
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from typing import Any, Self, TypeAlias

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from .._errors import Error, InvalidInputError
from .._loop import Folder, Loop, Value, explaining_mismatches
from .._mean import Mean, with_count
from .._sampler import MicroBatch, Sampler
from . import _recovery
from ._buffers import Buffers
from ._empty_loss import zero_gradients
from ._state import Frozen, Scheduler, Stateful

Load: TypeAlias = Callable[[Iterable[list[int]]], Iterable[Any]]
_UNEVEN_PASSES = (
    "All ranks must have the same model, with the same parameters frozen. With a sampler, ranks make "
    "different numbers of passes, so the loss function must make no collective of its own."
)


class Steps(Loop):
    model: nn.Module
    """The wrapped model of the present group."""
    optimizer: Optimizer
    scheduler: Scheduler | None

    def __init__(
        self,
        sampler: Sampler | None,
        load: Load | None,
        max_grad_norm: float | None,
        scaler: torch.GradScaler | None,
        state: Mapping[str, Stateful] | None,
        checkpoints: Folder | None,
        checkpoint_every: int | None,
    ) -> None:
        _recovery.default_group()
        super().__init__(sampler, checkpoints, checkpoint_every)
        if not (load is None or callable(load)):
            raise InvalidInputError(
                "load must be a function, such as "
                "lambda indices: DataLoader(dataset, batch_sampler=indices)"
            )
        if load and not sampler:
            raise InvalidInputError("load needs a sampler, which gives it the indices")
        if max_grad_norm is not None and not max_grad_norm > 0:
            raise InvalidInputError(
                f"max_grad_norm must be above 0, not {max_grad_norm}"
            )
        self._load, self._max_grad_norm = load or iter, max_grad_norm
        self._scaler = scaler or torch.GradScaler("cpu", enabled=False)
        self._others: dict[str, Stateful] = {"scaler": scaler} if scaler else {}
        for name, it in (state or {}).items():
            if not (hasattr(it, "state_dict") and hasattr(it, "load_state_dict")):
                raise InvalidInputError(
                    f"state[{name!r}] needs the methods state_dict and load_state_dict"
                )
            self._others[f"state.{name}"] = it

    @property
    def rank(self) -> int:
        return dist.get_rank()

    @property
    def world_size(self) -> int:
        return dist.get_world_size()

    @property
    def loss(self) -> float:
        """The mean loss of the latest step's whole batch. It is NaN before the first step."""
        return float(self._results.get("loss", "nan"))

    def run(
        self,
        loss: Callable[[Any, Any], torch.Tensor | Mean],
        *,
        steps: int | None = None,
        epochs: int | None = None,
        on_group: Callable[[Self], object] | None = None,
        after_step: Callable[[Self], object] | None = None,
    ) -> None:
        """Trains until `steps` or `epochs` are complete, counted from the start of the training.

        `loss(model, batch)` calls the wrapped `model` on one micro-batch, and returns the mean
        loss. `batch` is a list of indices, or what `load` has made of that list. Without a
        sampler it is `None`. The function may return `Mean(loss, count)` to say how many things,
        such as tokens, the mean is of. Otherwise a micro-batch counts by its samples, and without
        a sampler all ranks count alike.

        `on_group(training)` is called whenever a group starts to train, and `after_step(training)`
        after each step. Both may make collectives.
        """
        self._loss = loss
        try:
            self._run(steps, epochs, _guarded(on_group), _guarded(after_step))
        finally:
            # This ends a loader's worker processes.
            self._batches: Iterator[Any] = iter(())

    @contextmanager
    def _between_steps(self) -> Iterator[None]:
        """A failure during an evaluation must not leave the model in its evaluation mode."""
        modes = [(it, it.training) for it in self.model.modules()]
        try:
            yield
        except Error:
            for module, mode in modes:
                module.training = mode
            raise

    def _gather(self, value: Value) -> list[Value]:
        values: list[Any] = [None] * self.world_size
        dist.all_gather_object(values, value)
        return values

    def _recover(self) -> None:
        _recovery.recover()

    def _statefuls(self) -> dict[str, Stateful]:
        """All that has state, apart from the model and the optimizer."""
        scheduler = {"scheduler": self.scheduler} if self.scheduler else {}
        return {**self._others, **scheduler, "frozen": Frozen(self.model)}

    def _prepare(self) -> None:
        wrappers = (
            it for it in self.model.modules() if isinstance(it, DistributedDataParallel)
        )
        self._ddp = next(wrappers, None)
        if self._ddp and self._ddp.process_group.size() != self.world_size:
            raise InvalidInputError(
                "DistributedDataParallel must average over all ranks"
            )
        # Whether a rank can make a backward pass without the other ranks. FSDP makes collectives in
        # every pass, and DDP with `static_graph` must sum the gradients of its first pass.
        self._can_accumulate = bool(self._ddp and not self._ddp.static_graph)
        self._check_optimizer()
        self._buffers, self._frozen = Buffers(self.model), Frozen(self.model)
        self._frozen_when_prepared = self._frozen.state_dict()
        self._device = next(self.model.parameters()).device
        if self._has_sampler:
            if any(isinstance(it, nn.SyncBatchNorm) for it in self.model.modules()):
                raise InvalidInputError(
                    "SyncBatchNorm needs each rank to make one pass in each step, which a sampler "
                    "cannot keep to after a failure; use plain batch normalisation, or no sampler"
                )
            # A `DataLoader` draws its workers' seeds here, and they should differ between ranks.
            self._seed(self._share(self._sampler)[0].seed ^ 1)
            self._batches = iter(
                self._load(self._indices_to_come(copy.copy(self._sampler)))
            )

    def _optimized(self) -> list[torch.Tensor]:
        return [it for group in self.optimizer.param_groups for it in group["params"]]

    def _check_optimizer(self) -> None:
        if not set(self._optimized()) <= set(self.model.parameters()):
            raise InvalidInputError(
                "the optimizer has parameters that the model lacks, so they would not be trained "
                "on the whole batch; under FSDP, make the optimizer after fully_shard"
            )
        if getattr(self.scheduler, "optimizer", self.optimizer) is not self.optimizer:
            raise InvalidInputError("the scheduler belongs to another optimizer")

    def _indices_to_come(self, sampler: Sampler) -> Iterator[list[int]]:
        """A loader reads ahead, so this advances a copy of the sampler."""
        while sampler.step < self._last_step:
            yield from (it.indices.tolist() for it in self._share(sampler))
            sampler.advance()

    def _share(self, sampler: Sampler) -> list[MicroBatch]:
        """This rank's micro-batches, with fillers of weight 0 where it must match the others' passes."""
        size = self.world_size
        share = sampler.share(self.rank, size)
        passes = (
            1 if self._can_accumulate else -(-sampler._native.micro_batches() // size)
        )
        if len(share) < passes:
            share.append(sampler.share(0, size)[0]._replace(weight=0))
        return share

    def _seed(self, seed: int) -> None:
        # `torch.manual_seed` would also start up the other kinds of device.
        torch.default_generator.manual_seed(seed)
        if self._device.type != "cpu":
            torch.get_device_module(self._device).manual_seed_all(seed)

    def _compute(self) -> Callable[[], object]:
        # DDP sums only the gradients of the parameters that were not frozen when it was made.
        if self._ddp and self._frozen.state_dict() != self._frozen_when_prepared:
            self._prepare()
        self.model.zero_grad()
        self.optimizer.zero_grad()
        share: list[MicroBatch] | list[None] = [None]
        expected = self.world_size
        if self._has_sampler:
            share, expected = (
                self._share(self._sampler),
                self._sampler._native.batch_len(),
            )
        # The sum of the losses, and the number of things that they are of.
        total = count = 0.0
        with (
            explaining_mismatches(_UNEVEN_PASSES),
            self._buffers.step(len(share)) as passes,
        ):
            for at in passes:
                loss, weight = self._backward(share[at], expected, at + 1 == len(share))
                if weight:
                    total, count = total + loss * weight, count + weight
            sums = torch.tensor([total, count], dtype=torch.float64, device="cpu")
            dist.all_reduce(sums)
        total, count = sums.tolist()
        return lambda: self._update(total, count, expected)

    def _backward(
        self, micro_batch: MicroBatch | None, expected: int, is_last: bool
    ) -> tuple[float, float]:
        """Adds a micro-batch's part to the gradients, and returns its mean loss and its count."""
        batch, samples, ddp = None, 1, self._ddp
        if micro_batch:
            self._seed(micro_batch.seed)
            batch, samples = self._next_batch(), len(micro_batch.indices)
        is_local = self._can_accumulate and not is_last
        with ddp.no_sync() if ddp and is_local else nullcontext():
            # Clearing this flag stops DDP's broadcast of the buffers, which `Buffers` makes in its place.
            # DDP sets the flag again in a forward pass whose gradients it will sum, so below it also
            # shows whether the loss function has called the wrapper.
            if ddp:
                ddp.require_forward_param_sync = False
            loss, count = with_count(self._loss(self.model, batch), samples)
            if not (isinstance(loss, torch.Tensor) and loss.numel() == 1):
                raise InvalidInputError(
                    f"a loss must be a tensor of one number, not {loss!r:.80}"
                )
            if ddp:
                if not (
                    is_local
                    or ddp.require_forward_param_sync
                    or ddp._use_python_reducer
                ):
                    raise InvalidInputError(
                        "the loss function must call the model that it is given, and call it "
                        "last with gradients on, or each rank would train a model of its own"
                    )
                ddp.require_forward_param_sync = False
            count = 0 if micro_batch and not micro_batch.weight else count
            # The wrapper divides the sum of the gradients by the number of ranks.
            part = self._scaler.scale(loss * (count * self.world_size / expected))
            with nullcontext() if count or loss.isfinite() else zero_gradients(part):
                part.backward()
        return loss.item(), count

    def _next_batch(self) -> Any:
        for batch in self._batches:
            return batch
        raise InvalidInputError("load must give one batch for each list of indices")

    def _update(self, loss: float, count: float, expected: int) -> None:
        parameters = self._optimized()
        # The total of the caller's own counts was not known until now.
        if count not in (0, expected):
            for parameter in parameters:
                if parameter.grad is not None:
                    parameter.grad.mul_(expected / count)
        if self._max_grad_norm:
            self._scaler.unscale_(self.optimizer)
            nn.utils.clip_grad_norm_(parameters, self._max_grad_norm)
        self._scaler.step(self.optimizer)
        self._scaler.update()
        if self.scheduler:
            self.scheduler.step()
        self._results["loss"] = loss / count if count else 0.0


def _guarded(
    function: Callable[[Any], object] | None,
) -> Callable[[Steps], None] | None:
    """Makes the caller's `on_group` or `after_step` run inside `_between_steps`."""
    if function is None:
        return None

    def call(training: Steps) -> None:
        with training._between_steps():
            function(training)

    return call
