"""What the default group keeps in torch's store, to outlive the rank that runs its coordinator."""

import json
import socket
from contextlib import suppress
from dataclasses import asdict

import torch.distributed as dist

from . import _addresses
from ._joining import Invitation

_PREFIX = "allhands/records"
_PROBE_SECONDS = 1

# The coordinators whose groups this process will not join as a newcomer: it has left them of its
# own accord, or they have stopped.
ruled_out: set[str] = set()


class Records:
    def __init__(self, store: dist.Store) -> None:
        """`store` is the default group's, of which its sub-groups' stores are parts."""
        self.store = store
        self._own = dist.PrefixStore(_PREFIX, store)
        self._published: Invitation | None = None

    def publish(self, invitation: Invitation) -> None:
        """Lets restarted ranks find the group."""
        if invitation != self._published:
            self._own.set("running", json.dumps(asdict(invitation)))
            self._published = invitation

    def withdraw(self) -> None:
        if self._running():
            self._own.set("running", "")

    def find_running(self) -> Invitation | None:
        invitation = self._running()
        if not invitation or invitation.name in ruled_out:
            return None
        host = invitation.host or _addresses.host_of(self.store) or "localhost"
        try:
            socket.create_connection(
                (host.strip("[]"), invitation.port), _PROBE_SECONDS
            ).close()
        except OSError as error:
            if isinstance(error, ConnectionRefusedError):
                ruled_out.add(invitation.name)
            return None
        # A new coordinator may have the same port, but withdraws this before it listens.
        return invitation if invitation == self._running() else None

    def elect(self, lost: Invitation, candidate: Invitation) -> Invitation:
        """The first candidate that anyone has put forward to replace a lost coordinator."""
        chosen = self._own.compare_set(
            f"replacements/{lost.name}", "", json.dumps(asdict(candidate))
        )
        return Invitation(**json.loads(chosen))

    def claim_succession(self, old_group: object, new_group: object) -> bool:
        """Whether no other group has taken over from the old one, under another coordinator."""
        claim = self._own.compare_set(f"successors/{old_group}", "", str(new_group))
        return claim.decode() == str(new_group)

    def forget_sub_groups(self) -> None:
        """The next sub-groups will have the same names, and Gloo would dial the old addresses."""
        # Not every store can list or forget.
        with suppress(RuntimeError):
            for key in self.store.list_keys():
                _, is_nested, rest = key.partition("//")
                if is_nested and not rest.startswith("allhands/"):
                    self.store.delete_key(key)

    def _running(self) -> Invitation | None:
        note = self._own.check(["running"]) and self._own.get("running")
        return Invitation(**json.loads(note)) if note else None
