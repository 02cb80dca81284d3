"""Keeps the ranks' states alike, where each rank holds the whole state.

A step has two parts. The first makes all the collectives and changes nothing, and the second changes
the state and makes no collective. So after a failure each survivor has a whole state, although some
may be a step ahead of others. A new group starts by giving all its ranks the state of the furthest.
"""

from abc import abstractmethod
from contextlib import suppress
from pathlib import Path
from typing import Any

from . import _drift
from ._errors import Error, InvalidInputError, describe
from ._loop import Loop, Standing, Value


class Replicated(Loop):
    _offered_step = 0
    """The step from which the job has set out to resume."""

    def _restore(self) -> None:
        saved = self._checkpoints.newest() if self._checkpoints else 0
        ours = Standing(
            self._is_current,
            self.step if self._is_current else max(self.step, saved),
            self._has_ended_step,
            self._settings(),
            self._progress(),
        )
        standings = self._standings(ours)
        source = max(range(len(standings)), key=lambda rank: standings[rank].position)
        furthest = standings[source]
        self._check_settings(standings, source)
        progress = furthest.progress
        if not furthest.is_current:
            if furthest.step < self._offered_step:
                raise InvalidInputError(
                    f"the rank with the checkpoint of step {self._offered_step} was lost before "
                    "the others had its state, so start the job again"
                )
            self._offered_step = furthest.step
            progress = self._start_from(source, saved)
        has_state = [
            it.is_current and it.position == furthest.position for it in standings
        ]
        has_state[source] = True
        if not all(has_state):
            self._copy_state(source, has_state[self.rank])
        self._take_progress(progress)
        self._is_current = True

    def _start_from(self, source: int, saved: int) -> dict[str, Any]:
        """Has the source load its checkpoint, if it has one, and returns the source's progress."""
        try:
            if self.rank == source and self._checkpoints and saved > self.step:
                self._resume(self._checkpoints, saved, logs=True)
        except Exception as error:
            # The others would otherwise go on without this rank, and perhaps from the beginning.
            with suppress(Error):
                self._gather(describe(error))
            raise
        self._results.pop("is_stopped", None)
        progress: dict[str, Any] | str = self._gather(self._progress())[source]
        if isinstance(progress, str):
            raise InvalidInputError(
                f"rank {source} cannot resume: {progress}", [source]
            )
        return progress

    def _compare_models(self) -> None:
        ours = self._summaries()
        unlike = _drift.first_unlike(ours, self._broadcast(ours))
        _drift.check(self._gather(unlike), self.step)

    def _save(self) -> None:
        if self.rank == 0:
            self._save_without_group()

    def _save_without_group(self) -> None:
        checkpoints = self._checkpoints
        if checkpoints and checkpoints.newest() < self.step:
            try:
                self._write(partial := checkpoints.begin(self.step))
                checkpoints.complete(partial, self.step, self._progress())
            except (OSError, RuntimeError):
                # Another rank that has been quicker removes our temporary folder.
                if checkpoints.newest() < self.step:
                    raise

    @abstractmethod
    def _copy_state(self, source: int, has_state: bool) -> None:
        """Sends the source's state to the ranks that lack it. If that fails, it changes nothing."""

    @abstractmethod
    def _summaries(self) -> _drift.Summaries: ...

    @abstractmethod
    def _broadcast(self, value: Value) -> Value:
        """Gives every rank the plain data of rank 0."""

    @abstractmethod
    def _write(self, folder: Path) -> None: ...
