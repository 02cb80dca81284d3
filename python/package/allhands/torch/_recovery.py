"""Replaces torch's default group, after a failure or to take in newcomers."""

import os
import sys

import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d
from torch.nn.parallel import DistributedDataParallel

from .._communicator import Communicator
from .._errors import UnsupportedError
from . import _caches, _external, _joining, _regrouping
from ._group import Group, Request
from ._joining import Joined
from ._mixed_group import MixedGroup
from ._tensors import Tensors


def recover() -> None:
    """After a failure, makes the default group a new group of the survivors. Each must call it.

    They keep their order and are numbered from 0. The old group and its sub-groups stay failed, so
    make sub-groups again, and wrap the model in a new `DistributedDataParallel`. That copies rank
    0's weights to all. Survivors may be a step apart, so copy the rest of its state too.

    A rank that the others have gone on without gets a `JoinError`.
    """
    group, request = default_group()
    if _external.VARIABLE in os.environ:
        raise UnsupportedError(
            f"{_external.VARIABLE} is set, but the group has not joined that coordinator: import "
            "allhands.torch before init_process_group, and give it no init_method or store"
        )
    # Recovering fails our own groups. Ranks that wait for us in another backend's group must come too.
    for other in list(c10d._world.pg_map):
        if isinstance(other, MixedGroup):
            other.others.abort()
        elif not isinstance(other, Group):
            other.abort()
    _replace(
        group, request, _regrouping.recovered(group.member.joined, request.records)
    )


def admit() -> bool:
    """Takes in the restarted ranks that wait in `init_process_group`. Returns whether there were any.

    It is a collective that costs as much as a barrier. If it returns `True`, the default group is a
    new one with the newcomers last, so go on as after `recover`.
    """
    if not has_newcomers():
        return False
    group, request = default_group()
    successors = []

    def admit(*_: Communicator | Tensors) -> None:
        group.member.leave_sub_groups()
        successors.append(_regrouping.admitted(group.member.joined))

    group.member.call(admit, False, [], [])
    _replace(group, request, *successors)
    return True


def has_newcomers() -> bool:
    group, request = default_group()
    counts = []

    def newcomers(comm: Communicator, *_: Tensors) -> None:
        counts.append(comm.newcomers())

    if (invitation := group.member.joined.invitation) and group.rank() == 0:
        request.records.publish(invitation)
    group.member.call(newcomers, False, [], [])
    return any(counts)


def default_group() -> tuple[Group, Request]:
    group = dist.group.WORLD
    if not (isinstance(group, Group) and group.request):
        raise UnsupportedError(
            'the default group must come from init_process_group("allhands"), '
            "without enable_reconfigure"
        )
    return group, group.request


def _replace(old: Group, request: Request, joined: Joined) -> None:
    joined, store = _regrouping.settled(joined, request.records)
    rank, _, size, _ = joined.handle.place()
    _reset_wrappers()
    dist.destroy_process_group()
    _caches.forget_old_ranks()
    c10d._world.group_count = joined.first_group_number
    _joining.handed_over[:] = [joined]
    # Each call would add another "[rank N]" to the lines of a traceback.
    hook = sys.excepthook
    dist.init_process_group(
        request.backend,
        # A newcomer gets this prefix from `env://`.
        store=dist.PrefixStore("default_pg", store) if store else request.store,
        rank=rank,
        world_size=size,
        timeout=old.timeout,
        pg_options=request.options,
        device_id=request.device_id,
    )
    sys.excepthook = hook
    new, request = default_group()
    # Where the newcomers, whose default group is named "0", look for their sub-groups.
    c10d._world.pg_map[new] = request.backend, request.records.store


def _reset_wrappers() -> None:
    """An old one that awaits a backward pass would take part in the next wrapper's."""
    for it in _caches.instances(DistributedDataParallel):
        if hasattr(it, "reducer") and it.process_group in c10d._world.pg_map:
            it.reducer._reset_state()
