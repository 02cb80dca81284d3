"""The status of a group, with the same facts as `allhands status --json`."""

import json
import os
from dataclasses import dataclass
from typing import Self

from . import _native, _settings


@dataclass(frozen=True, kw_only=True)
class RankStatus:
    """One rank of a `Status`."""

    rank: int | None
    """Its rank, once it is a member."""
    asked_for: int | None
    """The rank in its settings, by which its launcher knows it."""
    member: str | None
    """Its id, if it is a member of a fleet."""
    host: str
    process: int
    state: str
    """What it is doing, such as `"computing"` or `"in_call"`."""
    finished: int
    """The collectives that it has finished, not counting those in sub-groups."""
    call: str | None
    """The call that it is in, with its source line."""
    waited_seconds: float | None
    """How long that call has made no progress."""
    last_call: str | None
    """While it computes: its last call, with its source line."""
    idle_seconds: float | None
    """How long ago that call ended."""
    waiting_share: float | None
    """The share of the recent time for which its calls have waited, from 0 to 1."""


@dataclass(frozen=True, kw_only=True)
class Status:
    """A group as its coordinator sees it, up to a quarter of a second ago."""

    ranks: list[RankStatus]
    """The members in rank order, and then the ranks that wait to become members."""
    failure: str | None
    """The group's error, if it has failed."""
    cause: str | None
    """What holds the group up, if a call has waited for a second."""
    straggler: int | None
    """The rank that the others have waited for most, if it has steadily kept them waiting."""
    recent_seconds: float | None
    """How far back `straggler` and each rank's `waiting_share` look."""

    @classmethod
    def fetch(cls, **settings: _settings.Setting) -> Self:
        """Asks a coordinator, without disturbing its group. Settings are as for `join`."""
        facts = json.loads(_native.status(_settings.layers(os.environ, settings)))
        return cls(**facts | {"ranks": [RankStatus(**it) for it in facts["ranks"]]})
