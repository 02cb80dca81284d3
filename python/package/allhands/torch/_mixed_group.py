"""A group that leaves some devices to other backends, as in `cpu:allhands,cuda:nccl`.

Once a backend has given torch a whole process group, as ours does, torch creates no other backend for
that group. So we have torch make a second group for the other devices, and pass their calls to that
group.
"""

from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d
from torch.utils._pytree import tree_leaves

from .._errors import UnsupportedError
from ._calls import Calls
from ._compiling import never_compiled
from ._group import Group

_Kind = dist.ProcessGroup.BackendType


def free_kind(backends: dict[str, str]) -> _Kind:
    """The kind under which to register our backend beside these. A group keeps one of each kind."""
    kinds = {dist.Backend.backend_type_map[name] for name in backends.values()}
    return _Kind.UNDEFINED if _Kind.CUSTOM in kinds else _Kind.CUSTOM


class MixedGroup(Group):
    others: dist.ProcessGroup

    def add_backends(
        self,
        backends: dict[str, str],
        global_ranks: list[int],
        options: object,
        device_id: torch.device | None,
    ) -> None:
        # The store may hold keys from an earlier default group and its sub-groups, but not under this name.
        joined = self.member.joined
        name = c10d.GroupName(f"allhands-{(joined.parent or joined.handle).group_id()}")
        others, _ = c10d._new_process_group_helper(
            self.size(),
            self.rank(),
            global_ranks,
            ",".join(f"{device}:{backend}" for device, backend in backends.items()),
            self.get_group_store(),
            name,
            backend_options=options,
            timeout=self.timeout,
            pg_tag=name,
            device_id=device_id if device_id and device_id.type in backends else None,
        )
        assert isinstance(others, dist.ProcessGroup)
        # It lives and ends with us, and is no group of the user's.
        c10d._cleanup_process_group_global_state(others)
        self.others = others
        # Registering a backend binds it to the group's device, in the place of its own.
        self.bound_device_id = others.bound_device_id
        for device, backend in backends.items():
            kind = dist.Backend.backend_type_map[backend]
            made = others._get_backend(torch.device(device))
            self._register_backend(torch.device(device), kind, made)
        # torch would make the sub-groups of a bound group by splitting it, which we cannot do.
        self.bound_device_id = None

    @property
    def _device_types(self) -> list[torch.device]:
        return super()._device_types + self.others._device_types

    def _get_backend(self, device: torch.device) -> Any:
        is_ours = torch.device(device).type in self._devices
        return self._backend if is_ours else self.others._get_backend(device)

    def set_timeout(self, timeout: timedelta) -> None:
        super().set_timeout(timeout)
        self.others.set_timeout(timeout)

    def abort(self) -> None:
        super().abort()
        self.others.abort()

    def shutdown(self) -> None:
        super().shutdown()
        self.others.shutdown()

    @property
    def supports_reconfigure(self) -> bool:
        return False

    def reconfigure(self, opts: Any) -> Any:
        raise UnsupportedError("a group of several backends cannot be reconfigured")


def _by_device(name: str) -> Callable[..., Any]:
    def call(self: MixedGroup, *arguments: Any, **keywords: Any) -> Any:
        # A barrier has no tensor, but its options have a device.
        devices = (
            getattr(it, "device", None) for it in tree_leaves((arguments, keywords))
        )
        device = next(filter(None, devices), None)
        is_theirs = device and torch.device(device.type) in self.others._device_types
        target = self.others if is_theirs else self._backend
        return getattr(target, name)(*arguments, **keywords)

    return call


for _name in vars(Calls).keys() & vars(dist.ProcessGroup).keys():
    if not _name.startswith("__"):
        setattr(MixedGroup, _name, _by_device(_name))
never_compiled(MixedGroup)
