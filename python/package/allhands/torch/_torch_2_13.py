"""Patches the functions that PyTorch 2.13 supports only for its own backends, so that ours works too.

Calls on other backends' groups are unchanged.
"""

from collections.abc import Callable
from datetime import timedelta
from functools import wraps
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

from ._group import Group

_library = torch.library.Library("_c10d_functional", "FRAGMENT")


def install() -> None:
    _patch("monitored_barrier", _monitored_barrier)
    _patch("_set_pg_timeout", _set_pg_timeout)
    _route_all_gather_out()


def _patch(name: str, ours: Callable[..., bool]) -> None:
    """`ours` returns whether the call was for it."""
    theirs = getattr(c10d, name)

    @wraps(theirs)
    def either(*arguments: Any, **keywords: Any) -> None:
        if not ours(*arguments, **keywords):
            theirs(*arguments, **keywords)

    for module in c10d, dist:
        if hasattr(module, name):
            setattr(module, name, either)


def _monitored_barrier(
    group: object = None,
    timeout: timedelta | float | None = None,
    wait_all_ranks: bool = False,
) -> bool:
    if is_ours := isinstance(group := group or dist.group.WORLD, Group):
        group.monitored_barrier(
            timedelta(seconds=timeout) if isinstance(timeout, float) else timeout
        )
    return is_ours


def _set_pg_timeout(timeout: timedelta, group: object = None) -> bool:
    if is_ours := isinstance(group := group or dist.group.WORLD, Group):
        group.set_timeout(timeout)
    return is_ours


def _route_all_gather_out() -> None:
    """Its kernel calls a method of the group that C++ does not look for in Python."""
    name = "_c10d_functional::all_gather_into_tensor_out"

    def route(key: str) -> None:
        theirs = torch.library.get_kernel(name, key)

        def kernel(keys: Any, tensor: Any, size: int, group: Any, *, out: Any) -> Any:
            found = (
                c10d._resolve_process_group(c10d.GroupName(group))
                if isinstance(group, str)
                else group
            )
            if not isinstance(found, Group):
                return theirs.call_boxed(keys, tensor, size, group, out=out)
            work = found.all_gather_single(out, tensor.contiguous())
            torch._C._distributed_c10d._register_work(out, work)
            return out

        _library.impl(name, kernel, key, with_keyset=True)

    route("CPU")
    route("CUDA")
