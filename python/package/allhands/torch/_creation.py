"""The function that torch calls to create a default group or a sub-group."""

import sys
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

from .._errors import Error
from . import _caches, _joining, _records, _regrouping
from ._group import Group, Request
from ._joining import Joined
from ._member import Member, renumbered
from ._mixed_group import MixedGroup, free_kind
from ._records import Records
from ._rendezvous import Rendezvous


def create(options: Any, backend_options: object) -> Group:
    store, rank, size = options.store, options.group_rank, options.group_size
    global_ranks = options.global_ranks_in_group
    # torch tells a backend nothing of the group's other backends, or of the stores above its own.
    caller = sys._getframe(1).f_locals
    backends = caller["backend_config"].get_device_backend_map()
    others = {device: name for device, name in backends.items() if name != "allhands"}
    devices = [device for device in backends if device not in others]
    if not global_ranks:
        # As under the name "0", which a default group that has taken over does not have.
        records = Records(dist.PrefixStore("0/", caller["store"]))
        store = dist.PrefixStore("cpu/", records.store)
    place = store, rank, size, options.timeout, devices
    group = MixedGroup(*place, free_kind(others)) if others else Group(*place)
    if getattr(options, "enable_reconfigure", False) and not others:
        return group

    if global_ranks:
        joined = _join_sub_group(options)
    else:
        joined = _join_default_group(
            Rendezvous(store, size, options.timeout, records), rank, records
        )
        arguments = caller["backend"], caller["store"], caller["device_id"]
        group.request = Request(*arguments, backend_options, records)
        if joined.handle.origins():
            c10d._world.group_count = joined.first_group_number + 1
            _caches.separate_compiled_graphs(joined.first_group_number, rank)
    group.use(Member(joined, global_ranks))
    if isinstance(group, MixedGroup):
        device_id = caller["device_id"] or _default_groups_device()
        group.add_backends(others, global_ranks, backend_options, device_id)
    return group


def _default_groups_device() -> torch.device | None:
    world = dist.group.WORLD
    return world.others.bound_device_id if isinstance(world, MixedGroup) else None


def _join_sub_group(options: Any) -> Joined:
    world, ranks = dist.group.WORLD, options.global_ranks_in_group
    if isinstance(world, Group) and world.request:
        return _joining.sub_group(world.member.joined.handle, ranks, options.timeout)
    # The default group is another backend's, or may be reconfigured. So this group needs its own coordinator.
    rendezvous = Rendezvous(options.store, options.group_size, options.timeout)
    try:
        return rendezvous.join(options.group_rank)
    except Error as error:
        raise renumbered(error, ranks) from None


def _join_default_group(rendezvous: Rendezvous, rank: int, records: Records) -> Joined:
    if _joining.handed_over:
        return _joining.handed_over.pop()
    joined = rendezvous.join(rank)
    assert joined.invitation
    _records.ruled_out.add(joined.invitation.name)
    if joined.handle.origins():
        # It is a newcomer.
        joined, _ = _regrouping.settled(joined, records)
    return joined
