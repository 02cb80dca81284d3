"""What a rank has done so far, as `stats()` gives it."""

from dataclasses import dataclass
from typing import Self


class CallRecord(str):
    """A collective that a rank has begun, as in `#41 all_reduce(1024 x f32, Sum) at train.py:20`.

    The three times are `None` for most calls of a tight loop of small calls, which reading the
    clock would slow down. A call that has to wait for another rank is always timed.
    """

    __module__ = "allhands"

    number: int
    """Its place among the group's collectives, from 0."""
    name: str
    is_finished: bool
    """Whether it has succeeded, as opposed to running still or having failed."""
    started: float | None
    """The seconds from when this rank entered the group until the call began."""
    seconds: float | None
    """How long it took, or has been running."""
    seconds_waited: float | None
    """The part of `seconds` in which it waited for other ranks or for the network."""

    @classmethod
    def _of(
        cls,
        text: str,
        number: int,
        name: str,
        is_finished: bool,
        times: list[float | None],
    ) -> Self:
        call = cls(text)
        call.number, call.name, call.is_finished = number, name, is_finished
        call.started, call.seconds, call.seconds_waited = times
        return call


@dataclass(frozen=True, kw_only=True)
class Stats:
    """One rank's work in one group."""

    calls: int
    bytes_sent: int
    bytes_received: int
    seconds_waited: float
    recent_calls: list[CallRecord]
    """The last 32 collectives, oldest first."""
