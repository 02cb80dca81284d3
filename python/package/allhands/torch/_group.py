"""The process group that torch and its users hold.

The group handles calls itself, which spares each call a trip through torch's dispatcher. It is also the
only way in which PyTorch 2.13 lets Python provide a backend. The group has a `Backend` too, for the parts
of torch that ask a group for its backend and call that directly.
"""

import secrets
from dataclasses import dataclass
from datetime import timedelta
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch._C import _distributed_c10d as c10d

from .._errors import InvalidInputError, UnsupportedError
from . import _caches, _hosting
from ._calls import Calls
from ._compiling import never_compiled
from ._member import Member
from ._records import Records
from ._release import RELEASE
from ._rendezvous import Rendezvous
from ._work import Finished

# torch's stubs describe its methods by overloads, which no Python function can match.
# mypy: disable-error-code="misc, override"

_CAN_SUBCLASS_BACKEND = RELEASE >= (2, 14)


class _StandIn:
    def __init__(self, rank: int, size: int) -> None: ...


_BackendBase = c10d.Backend if TYPE_CHECKING or _CAN_SUBCLASS_BACKEND else _StandIn


@never_compiled
class Backend(Calls, _BackendBase):  # type: ignore[valid-type]
    # In PyTorch 2.14 and 2.15, each of these calls itself for ever unless it is overridden.
    supports_coalescing = supports_splitting = supports_shrinking = False
    supports_reconfigure = supports_window = False
    supports_time_estimate = _supports_time_estimate = False

    @property
    def options(self) -> Any:
        raise UnsupportedError("the allhands backend has no options")

    def set_timeout(self, timeout: timedelta) -> None:
        self.member.set_timeout(timeout)

    def name(self) -> str:
        return self.getBackendName()


@dataclass(frozen=True)
class Request:
    """The arguments of `init_process_group`, for `recover` to repeat."""

    backend: str
    store: dist.Store
    device_id: torch.device | None
    options: object
    records: Records


@never_compiled
class Group(Calls, dist.ProcessGroup):
    request: Request | None = None
    """Of the default group."""
    supports_window = False

    def __init__(
        self,
        store: dist.Store,
        rank: int,
        size: int,
        timeout: timedelta,
        devices: list[str],
        kind: dist.ProcessGroup.BackendType = dist.ProcessGroup.BackendType.CUSTOM,
    ) -> None:
        """It has no members until it is told to `use` one, or is reconfigured."""
        super().__init__(rank, size)  # type: ignore[call-arg]
        self._store = store
        self._rank, self._size, self.timeout = rank, size, timeout
        self._name = self._description = ""
        self._reconfigure_handle = f"allhands:{rank:05}:{secrets.token_hex(8)}"
        self._backend, self._devices = Backend(rank, size), devices
        if _CAN_SUBCLASS_BACKEND:
            self._set_default_backend(kind)
            for device in devices:
                self._register_backend(torch.device(device), kind, self._backend)

    def use(self, member: Member) -> None:
        self._member = self._backend._member = member
        self._rank, self._size = member.rank, member.size

    def set_timeout(self, timeout: timedelta) -> None:
        self.timeout = timeout
        if self._member:
            self._member.set_timeout(timeout)

    def abort(self) -> None:
        if self._member:
            self._member.abort("its process group was aborted")
            self._member.leave()

    def shutdown(self) -> None:
        # A store that the user has passed in is the user's to close.
        if self.request and dist.distributed_c10d._default_pg_init_method:
            _hosting.keep_store(self.request.store)
        if self._member:
            self._member.leave()

    @property
    def supports_reconfigure(self) -> bool:
        return True

    def get_reconfigure_handle(self) -> str:
        return self._reconfigure_handle

    def reconfigure(self, opts: Any) -> Finished:
        """Makes this the group of the processes whose handles are given, through the store."""
        handles = (
            sorted(opts.handles) if isinstance(opts.handles, set) else opts.handles
        )
        if self._reconfigure_handle not in handles or len(set(handles)) < len(handles):
            raise InvalidInputError(
                "the handles must differ from each other, and include this rank's own"
            )
        if self._member:
            self._member.abort("its process group was reconfigured")
            self._member.leave()
        store = dist.PrefixStore(f"reconfigure/{opts.uuid}", self._store)
        rendezvous = Rendezvous(store, len(handles), opts.timeout or self.timeout)
        had_members, old_place = bool(self._member), (self._rank, self._size)
        self.use(Member(rendezvous.join(handles.index(self._reconfigure_handle))))
        is_renumbered = had_members and old_place != (self._rank, self._size)
        if is_renumbered and self is dist.group.WORLD:
            _caches.forget_old_ranks()
        if opts.timeout:
            self.set_timeout(self.timeout)
        return Finished([])

    @property
    def _device_types(self) -> list[torch.device]:
        return [*map(torch.device, self._devices)]

    def _get_backend(self, device: torch.device) -> Any:
        if torch.device(device).type in self._devices:
            return self._backend
        return super()._get_backend(device)

    def get_group_store(self) -> dist.Store:
        return self._store

    def getRank(self) -> int:
        return self._rank

    def getSize(self) -> int:
        return self._size

    rank, size = getRank, getSize

    def getGroupName(self) -> str:
        return self._name

    def setGroupName(self, name: str) -> None:
        self._name = name

    def getGroupDesc(self) -> str:
        return self._description

    def setGroupDesc(self, description: str) -> None:
        self._description = description
