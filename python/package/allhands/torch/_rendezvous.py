"""Tells a group's ranks, through torch's store, where its coordinator is.

A store outlives `destroy_process_group` and torchrun's restarts, so a fixed key might hold an
address from an earlier group. Instead:

1. Each rank draws a ticket, and rank 0 answers every ticket with a fresh name for this rendezvous.
2. Under that name, each rank says which machine it is on.
3. Rank 0 starts the coordinator, and leaves each rank a note with its address and the token.
"""

import json
import os
import secrets
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import asdict
from datetime import timedelta

import torch.distributed as dist

from .. import _native
from .._errors import Error, JoinError
from . import _addresses, _hosting, _joining
from ._joining import Invitation, Joined
from ._records import Records

_LONGEST_PAUSE_SECONDS = 0.1


class _AlreadyRunning(Exception):
    def __init__(self, invitation: Invitation) -> None:
        self.invitation = invitation


class Rendezvous:
    """With the `records` of a default group, a rank may turn out to be a newcomer to it."""

    def __init__(
        self,
        store: dist.Store,
        size: int,
        timeout: timedelta,
        records: Records | None = None,
    ) -> None:
        self._store = dist.PrefixStore("allhands", store)
        self._store_host = _addresses.host_of(store)
        self._size, self._records = size, records
        self._timeout = _joining.clamped(timeout)
        self._deadline = time.monotonic() + self._timeout.total_seconds()

    def join(self, rank: int) -> Joined:
        try:
            coordinator, invitation = (None, self.attend(rank)) if rank else self.host()
        except _AlreadyRunning as running:
            coordinator, invitation = None, running.invitation
        handle = _joining.join(
            self._timeout,
            coordinator=invitation.address(self._store_host, coordinator is not None),
            token=invitation.token,
            world_size=self._size,
            rank=rank,
        )
        return Joined(handle, self._timeout, invitation, coordinator)

    def host(self) -> tuple[_native.Coordinator, Invitation]:
        """Rank 0's part."""
        name = secrets.token_hex(8)
        try:
            is_local = self._take_attendance(name) <= {_addresses.machine()}
            if self._records:
                self._records.withdraw()
                self._records.forget_sub_groups()
            token = None if os.environ.get("ALLHANDS_TOKEN") else secrets.token_hex(16)
            coordinator, invitation = _hosting.start_coordinator(
                self._size, token, is_local, self._store_host
            )
        except Error as error:
            self._leave_notes(name, {"error": str(error), "ranks": error.ranks or [0]})
            raise
        self._leave_notes(name, asdict(invitation))
        return coordinator, invitation

    def attend(self, rank: int) -> Invitation:
        """The other ranks' part."""
        name = self._await(f"answers/{self._store.add('tickets', 1)}", lambda: [0])
        self._store.set(f"{name}/machines/{rank}", _addresses.machine())
        key = f"{name}/notes/{rank}"
        note = json.loads(self._await(key, lambda: self._absent(name) or [0]))
        # Not every store can delete keys.
        with suppress(RuntimeError):
            self._store.delete_key(key)
        if "error" in note:
            raise JoinError(f"rank 0 gave up: {note['error']}", note["ranks"])
        return Invitation(**note)

    def _take_attendance(self, name: str) -> set[str]:
        keys = [f"{name}/machines/{rank}" for rank in range(1, self._size)]
        answered = self._store.add("answered", 0)
        for _ in self._attempts(lambda: self._absent(name)):
            for ticket in range(answered + 1, self._store.add("tickets", 0) + 1):
                self._store.set(f"answers/{ticket}", name)
                answered = self._store.add("answered", 1)
            if not keys or self._store.check(keys):
                break
        return {self._store.get(key).decode() for key in keys}

    def _leave_notes(self, name: str, note: dict[str, object]) -> None:
        for rank in range(1, self._size):
            self._store.set(f"{name}/notes/{rank}", json.dumps(note))

    def _absent(self, name: str) -> list[int]:
        ranks = range(1, self._size)
        return [r for r in ranks if not self._store.check([f"{name}/machines/{r}"])]

    def _await(self, key: str, absent: Callable[[], list[int]]) -> str:
        # The store's own wait ignores Ctrl-C.
        for _ in self._attempts(absent):
            if self._store.check([key]):
                break
        return self._store.get(key).decode()

    def _attempts(self, absent: Callable[[], list[int]]) -> Iterator[None]:
        """Yields at growing intervals, and at the deadline blames the `absent` ranks."""
        pause = 0.001
        yield
        while time.monotonic() < self._deadline:
            if self._records and (invitation := self._records.find_running()):
                raise _AlreadyRunning(invitation)
            time.sleep(pause)
            pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)
            yield
        ranks, milliseconds = absent(), self._timeout // timedelta(milliseconds=1)
        problem = f"timeout after {milliseconds}ms; missing ranks: {ranks}"
        raise JoinError(f"the group did not form in time: {problem}", ranks)
