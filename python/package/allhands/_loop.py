"""The training loop that NumPy and PyTorch share: it takes steps, recovers, and admits newcomers."""

import copy
import logging
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, Self, TypeVar

from ._checkpoints import Checkpoints
from ._errors import Error, InvalidInputError, MismatchError
from ._sampler import Sampler, whole

Value = TypeVar("Value")
Folder = str | os.PathLike[str]

# A fault that comes back in every group, such as a step that outlasts the call timeout, ends the training
# after this many recoveries that have neither lost a rank nor led to a new step.
_FRUITLESS_RECOVERIES = 10
_STEPS_PER_CHECKPOINT = 500
_UNLIKE_CALLS = (
    "In a training, all ranks must call stop() in the same step, make the same collectives "
    "and the same changes in after_step, and make no collective before run()."
)
log = logging.getLogger("allhands")


class Standing(NamedTuple):
    """What a rank tells the others about its state when a group starts."""

    is_current: bool
    """Whether it has this job's state, as opposed to its own initial state or a checkpoint."""
    step: int
    has_ended_step: bool
    settings: str
    progress: dict[str, Any]

    @property
    def position(self) -> tuple[bool, int, bool]:
        """How far the rank has come. The rank with the greatest position gives its state to the others."""
        return self.is_current, self.step, self.has_ended_step


class Loop(ABC):
    _KIND: ClassVar[str]
    """The name by which a checkpoint says which class has written it."""

    def __init__(
        self,
        sampler: Sampler | None,
        checkpoints: Folder | None,
        checkpoint_every: int | None,
    ) -> None:
        if not isinstance(sampler, Sampler | None):
            raise InvalidInputError(
                f"the sampler must be an allhands.Sampler, not {type(sampler).__name__}"
            )
        # Without a sampler from the caller, this one only counts the steps.
        self._sampler, self._has_sampler = sampler or Sampler(1, 1), bool(sampler)
        if checkpoint_every is None:
            checkpoint_every = _STEPS_PER_CHECKPOINT
        elif checkpoints is None:
            raise InvalidInputError("checkpoint_every needs a folder in checkpoints")
        self._checkpoint_every = whole("checkpoint_every", checkpoint_every, 1)
        self._checkpoints = None
        if checkpoints is not None:
            self._checkpoints = Checkpoints(checkpoints, self._KIND)
        self._last_step = self._furthest_step = 0
        self._is_current = self._is_updating = self._is_finished = False
        self._has_ended_step = True
        # What the latest step has left for `after_step` and for the loop, as plain data.
        self._results: dict[str, Any] = {}

    @property
    def step(self) -> int:
        """The steps that have been applied."""
        return self._sampler.step

    @property
    def epoch(self) -> int:
        """The epochs that are complete."""
        return self._sampler.epoch

    @property
    def ends_epoch(self) -> bool:
        """Whether the latest step was the last of an epoch."""
        return self.step > 0 and self.step % self._sampler.steps_per_epoch == 0

    @property
    @abstractmethod
    def rank(self) -> int:
        """This rank's number in the present group."""

    @property
    @abstractmethod
    def world_size(self) -> int:
        """The number of ranks in the present group."""

    def stop(self) -> None:
        """Ends the training early. Call it in `after_step`, on all ranks in the same step."""
        self._results["is_stopped"] = True

    def _run(
        self,
        steps: int | None,
        epochs: int | None,
        on_group: Callable[[Self], object] | None,
        after_step: Callable[[Self], object] | None,
    ) -> None:
        self._last_step = self._limit(steps, epochs)
        self._is_current = self._is_updating = self._is_finished = False
        # The batch gets a micro-batch for each rank now, in case a rank is lost before the first step.
        self._sampler._native.widen(self.world_size)
        fruitless = 0
        while True:
            furthest = self._furthest_step
            try:
                self._restore()
                self._prepare()
                if on_group:
                    on_group(self)
                if self._train_in_group(after_step):
                    return
                continue
            except Error as error:
                if not error.recoverable:
                    raise
                if self._is_updating:
                    raise InvalidInputError(
                        "a collective has failed in the middle of an update, which must make none"
                    ) from error
                fruitless = fruitless + 1 if self._furthest_step == furthest else 0
                if fruitless > _FRUITLESS_RECOVERIES:
                    error.add_note(
                        "No step has succeeded in spite of many recoveries. Make sure that the "
                        "program keeps no communicator or sub-group from before a failure."
                    )
                    raise
            # We recover outside the handler, since its exception keeps the failed step's tensors alive.
            if self._is_finished:
                # Other ranks may still need our state. But those that have finished too may have left.
                with suppress(Error):
                    self._recover()
                    continue
                self._save_without_group()
                return
            size = self.world_size
            self._recover()
            # A recovery that has lost a rank does not count, since that rank may have been the fault.
            if fruitless and self.world_size < size:
                fruitless -= 1

    def _limit(self, steps: int | None, epochs: int | None) -> int:
        if (steps is None) == (epochs is None):
            raise InvalidInputError("give either steps or epochs")
        if epochs is None:
            return whole("steps", steps)
        if not self._has_sampler:
            raise InvalidInputError(
                "without a sampler there are no epochs, so give steps"
            )
        return whole("epochs", epochs) * self._sampler.steps_per_epoch

    def _train_in_group(self, after_step: Callable[[Self], object] | None) -> bool:
        """Returns whether the training is done, or else newcomers have been admitted."""
        while True:
            if not self._has_ended_step:
                if after_step:
                    after_step(self)
                self._has_ended_step = True
            is_last = self.step >= self._last_step or "is_stopped" in self._results
            with explaining_mismatches(_UNLIKE_CALLS):
                # Comparing at steps 1, 2, 4 and so on finds a fault early, and costs little in a long run.
                if is_last or self.step.bit_count() == 1:
                    self._compare_models()
                if is_last or self.step % self._checkpoint_every == 0:
                    self._save()
                if is_last:
                    self._is_finished = True
                    # No rank may leave while another still lacks the last step.
                    self._gather(None)
                    return True
                if self._admit():
                    return False
            update = self._compute()
            self._is_updating = True
            update()
            self._sampler.advance()
            self._is_updating = self._has_ended_step = False
            self._furthest_step = max(self._furthest_step, self.step)

    def _standings(self, ours: Standing) -> list[Standing]:
        # A federated group carries only plain data.
        with explaining_mismatches(_UNLIKE_CALLS):
            return [*map(Standing._make, self._gather(tuple(ours)))]

    def _settings(self) -> str:
        """What all ranks must agree on, in words."""
        data = self._sampler._native.settings() if self._has_sampler else "its own data"
        saving = f", saving every {self._checkpoint_every}" if self._checkpoints else ""
        return f"{self._last_step} steps on {data}{saving}"

    def _check_settings(self, standings: list[Standing], source: int) -> None:
        expected = standings[source].settings
        odd = [rank for rank, it in enumerate(standings) if it.settings != expected]
        # A newcomer with other settings fails alone, so that it cannot end a job that is under way.
        if self.rank in odd or (odd and not standings[source].is_current):
            text = (
                f"the ranks disagree on the training: rank {source} runs {expected}; "
                f"rank {odd[0]} runs {standings[odd[0]].settings}"
            )
            raise MismatchError(text, odd)

    def _progress(self) -> dict[str, Any]:
        return {
            "sampler": self._sampler.state_dict(),
            "has_ended_step": self._has_ended_step,
            "results": self._results,
        }

    def _take_progress(self, progress: dict[str, Any]) -> None:
        self._sampler.load_state_dict(progress["sampler"])
        self._sampler._native.widen(self.world_size)
        self._has_ended_step = progress["has_ended_step"]
        self._results = dict(progress["results"])

    def _resume(self, checkpoints: Checkpoints, step: int, *, logs: bool) -> None:
        path = checkpoints.path(step)
        if step > self._last_step:
            raise InvalidInputError(
                f"the checkpoint {path} is past the end of a training of {self._last_step} steps"
            )
        try:
            progress = checkpoints.progress(step)
            # The sampler is checked first but changed last, so that it never runs ahead of the state.
            (sampler := copy.copy(self._sampler)).load_state_dict(progress["sampler"])
            if sampler.step != step:
                raise InvalidInputError(
                    f"{path} says that it is of step {sampler.step}"
                )
            self._read(path)
        except Exception as error:
            error.add_note(
                f"The training was resuming from {path}. If that checkpoint is damaged, delete it, "
                "and the one before it will be used. To start afresh, choose another folder."
            )
            raise
        self._take_progress(progress)
        if logs:
            log.warning("allhands: resuming from the checkpoint %s", path)

    @abstractmethod
    def _gather(self, value: Value) -> list[Value]:
        """Gives every rank all the ranks' plain data."""

    @abstractmethod
    def _recover(self) -> None: ...

    @abstractmethod
    def _admit(self) -> bool:
        """Takes in the newcomers, and returns whether there were any."""

    @abstractmethod
    def _restore(self) -> None:
        """Gives all ranks of a new group the same state."""

    def _save_without_group(self) -> None:
        """Saves the trained model, in case the rank that should have saved it was lost."""

    def _compare_models(self) -> None:
        """Raises an error if the ranks' models have drifted apart."""

    @abstractmethod
    def _save(self) -> None:
        """Saves a checkpoint of this step, if checkpoints are wanted and it has none yet."""

    @abstractmethod
    def _prepare(self) -> None:
        """Makes whatever depends on the group."""

    @abstractmethod
    def _compute(self) -> Callable[[], object]:
        """Makes the step's collectives, and returns the function that applies the step."""

    @abstractmethod
    def _read(self, folder: Path) -> None: ...


@contextmanager
def explaining_mismatches(causes: str) -> Iterator[None]:
    """Adds the likely causes to a mismatch, whose text shows only the loop's own calls."""
    try:
        yield
    except MismatchError as error:
        error.add_note(causes)
        raise
