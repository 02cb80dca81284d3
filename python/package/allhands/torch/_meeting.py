"""Tells a group's ranks, through torch's store, where its coordinator is.

A store outlives `destroy_process_group` and torchrun's restarts, so a fixed key might hold an
address from an earlier group. Instead:

1. Each rank draws a ticket, and rank 0 answers every ticket with a fresh name for this meeting.
2. Under that name, each rank says which machine it is on.
3. Rank 0 starts the coordinator, and leaves each rank a note with its address and the token.
"""

import json
import os
import secrets
import socket
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from ipaddress import ip_address
from pathlib import Path

import torch.distributed as dist

from .. import _native, _settings
from .._errors import Error, JoinError

_LONGEST_PAUSE_SECONDS = 0.1


@dataclass(frozen=True)
class Invitation:
    address: str
    token: str | None
    """`None` if the user has set one, which then stays out of the store."""
    coordinator: _native.Coordinator | None = None


class Meeting:
    def __init__(self, store: dist.Store, size: int, seconds: float) -> None:
        self._store = dist.PrefixStore("allhands", store)
        self._store_host = _host_of(store)
        self._size = size
        self._deadline = time.monotonic() + seconds

    @property
    def store_is_served(self) -> bool:
        return self._store_host is not None

    def host(self) -> Invitation:
        """Rank 0's part."""
        name = secrets.token_hex(8)
        try:
            machines = self._take_attendance(name)
            invitation, host = self._start_coordinator(machines <= {_machine()})
        except Error as error:
            self._leave_notes(name, {"error": str(error), "ranks": error.ranks or [0]})
            raise
        port = invitation.address.rpartition(":")[2]
        self._leave_notes(name, {"host": host, "port": port, "token": invitation.token})
        return invitation

    def attend(self, rank: int) -> Invitation:
        """The other ranks' part."""
        name = self._await(f"answers/{self._store.add('tickets', 1)}", lambda: [0])
        self._store.set(f"{name}/machines/{rank}", _machine())
        key = f"{name}/notes/{rank}"
        note = json.loads(self._await(key, lambda: self._absent(name) or [0]))
        # Not every store can forget.
        with suppress(RuntimeError):
            self._store.delete_key(key)
        if "error" in note:
            raise JoinError(f"rank 0 gave up: {note['error']}", note["ranks"])
        return Invitation(
            _address(note["host"] or self._store_host, note["port"]), note["token"]
        )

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

    def _start_coordinator(self, is_local: bool) -> tuple[Invitation, str | None]:
        """Also returns the host for others to dial, or `None` for that of the store."""
        variables = _settings.ambient_variables()
        token = None if variables.get("ALLHANDS_TOKEN") else secrets.token_hex(16)
        layers = _settings.layers(variables, {"token": token})

        def start(host: str) -> _native.Coordinator:
            return _native.Coordinator(
                self._size, _address(host, 0), layers, in_a_rank=True
            )

        if bound := variables.get("ALLHANDS_BIND") or is_local and "127.0.0.1":
            coordinator, own = start(bound), bound
        else:
            try:
                coordinator = start("::")
            except Error:
                coordinator = start("0.0.0.0")
            own = "127.0.0.1"
        host = variables.get("ALLHANDS_ADVERTISE") or bound or self._outward_host()
        address = _address(own, coordinator.address.rpartition(":")[2])
        return Invitation(address, token, coordinator), host

    def _outward_host(self) -> str | None:
        """Our address on the way to the store, which every rank can reach."""
        if self._store_host is None:
            return socket.gethostname()
        places = socket.getaddrinfo(self._store_host, 1, type=socket.SOCK_DGRAM)
        for family, kind, _, _, place in places:
            # Connecting picks a route, and sends nothing.
            with suppress(OSError), socket.socket(family, kind) as probe:
                probe.connect(place)
                own = str(probe.getsockname()[0])
                if own == place[0] or ip_address(own).is_loopback:
                    # The store is on this machine, and the others know their own way to it.
                    return None
                return own
        return socket.gethostname()

    def _leave_notes(self, name: str, note: dict[str, object]) -> None:
        for rank in range(1, self._size):
            self._store.set(f"{name}/notes/{rank}", json.dumps(note))

    def _absent(self, name: str) -> list[int]:
        ranks = range(1, self._size)
        return [r for r in ranks if not self._store.check([f"{name}/machines/{r}"])]

    def _await(self, key: str, absent: Callable[[], list[int]]) -> str:
        # The store's own wait is deaf to Ctrl-C.
        for _ in self._attempts(absent):
            if self._store.check([key]):
                break
        return self._store.get(key).decode()

    def _attempts(self, absent: Callable[[], list[int]]) -> Iterator[None]:
        """Yields at growing intervals, and at the deadline blames the `absent` ranks."""
        pause = 0.001
        yield
        while time.monotonic() < self._deadline:
            time.sleep(pause)
            pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)
            yield
        ranks = absent()
        raise JoinError(
            f"the group did not form in time; missing ranks: {ranks}", ranks
        )


def _host_of(store: dist.Store) -> str | None:
    while isinstance(store, dist.PrefixStore):
        store = store.underlying_store
    return store.host if isinstance(store, dist.TCPStore) else None


def _machine() -> str:
    """The same for processes that share a loopback interface. Host names are not unique."""
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text()
        return boot + os.readlink("/proc/self/ns/net")
    except OSError:
        return socket.gethostname()


def _address(host: str | None, port: object) -> str:
    host = host or "localhost"
    return f"[{host.strip('[]')}]:{port}" if ":" in host else f"{host}:{port}"
