"""Joins a group or a sub-group, with torch's timeout as the default for joining and for calls."""

from dataclasses import dataclass, replace
from datetime import timedelta

from .. import _native, _settings
from . import _addresses

# The range of the crate's timeouts.
_SHORTEST, _LONGEST = timedelta(milliseconds=1), timedelta(days=365)


@dataclass(frozen=True)
class Invitation:
    """How to reach a coordinator that runs in a rank's process."""

    name: str
    host: str | None
    """`None` stands for the store's host."""
    port: int
    token: str | None
    """`None` if the user has set one, which then stays out of the store."""
    is_local: bool
    """All the ranks are on one machine."""

    def address(self, store_host: str | None, is_ours: bool) -> str:
        own = _addresses.bound_host(self.is_local) or "127.0.0.1"
        host = own if is_ours else self.host or store_host or "localhost"
        return _addresses.with_port(host, self.port)

    def moved_to(self, address: str) -> "Invitation":
        host, _, port = address.rpartition(":")
        # Others have a way of their own to what is loopback for us.
        is_here = host.startswith("127.") or host == "[::1]"
        return replace(self, host=self.host if is_here else host, port=int(port))


@dataclass
class Joined:
    handle: _native.Handle
    timeout: timedelta
    invitation: Invitation | None = None
    """It is set if the group has met through a store that is still alive. Otherwise the group makes a store."""
    coordinator: _native.Coordinator | None = None
    """The group's first coordinator, if that runs in this process."""
    parent: _native.Handle | None = None
    """The default group, if this is a sub-group that shares the default group's coordinator."""

    @property
    def coordinator_host(self) -> str:
        return (self.handle.coordinator_address() or "").rpartition(":")[0].strip("[]")

    @property
    def first_group_number(self) -> int:
        """The number from which torch counts the names of groups, after a recovery or an admission.

        Meshes and compiled graphs find a group by its name, so no old name may be used again.
        """
        return (self.handle.group_id() or 0) % 10**12


# A default group that has formed already, for the next `init_process_group` to take.
handed_over: list[Joined] = []


def clamped(timeout: timedelta) -> timedelta:
    return min(max(timeout, _SHORTEST), _LONGEST)


def join(timeout: timedelta, **place: _settings.Setting) -> _native.Handle:
    defaults = dict.fromkeys(
        ["ALLHANDS_JOIN_TIMEOUT", "ALLHANDS_CALL_TIMEOUT"],
        str(clamped(timeout).total_seconds()),
    )
    chosen = {key: it for key, it in _native.ambient_variables().items() if it}
    return _native.Handle.join(_settings.layers(defaults | chosen, place))


def sub_group(parent: _native.Handle, ranks: list[int], timeout: timedelta) -> Joined:
    joined = Joined(parent.sub_group(ranks), clamped(timeout), parent=parent)
    if not _native.ambient_variables().get("ALLHANDS_CALL_TIMEOUT"):
        joined.handle.set_call_timeout(joined.timeout)
    return joined
