"""What the default group keeps in torch's store, for restarted ranks to find."""

import json
import socket
import threading
from contextlib import suppress
from dataclasses import asdict

import torch.distributed as dist

from . import _addresses
from ._joining import Invitation

_PREFIX = "allhands/records"
_PROBE_SECONDS = 1
_STORE_SECONDS = 5

# The groups that this process will not join as a newcomer, having left them of its own accord.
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

    def try_to_publish(self, invitation: Invitation) -> bool:
        """Returns whether the store is alive."""

        def attempt() -> None:
            with suppress(RuntimeError):
                self.publish(invitation)
                # `set` waits for no answer.
                answers.append(self._running())

        answers: list[Invitation | None] = []
        # A store that is frozen would hold us for its whole timeout.
        thread = threading.Thread(target=attempt, name="allhands", daemon=True)
        thread.start()
        thread.join(_STORE_SECONDS)
        return bool(answers)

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
        except OSError:
            return None
        # A new coordinator may have the same port, but withdraws this before it listens.
        return invitation if invitation == self._running() else None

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
