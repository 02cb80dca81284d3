"""What torch calls to make a group."""

import sys
from typing import Any

from .._errors import Error
from . import _joining, _records, _regrouping
from ._group import Group, Request
from ._joining import Joined
from ._member import Member, renumbered
from ._mixed_group import MixedGroup
from ._records import Records
from ._rendezvous import Rendezvous


def create(options: Any, backend_options: object) -> Group:
    store, rank, size = options.store, options.group_rank, options.group_size
    global_ranks = options.global_ranks_in_group
    # torch tells a backend nothing of the group's other backends, or of the stores above its own.
    caller = sys._getframe(1).f_locals
    backends = caller["backend_config"].get_device_backend_map()
    others = {device: name for device, name in backends.items() if name != "allhands"}
    kind = MixedGroup if others else Group
    devices = [device for device in backends if device not in others]
    group = kind(store, rank, size, options.timeout, devices)
    if getattr(options, "enable_reconfigure", False) and not others:
        return group

    if global_ranks:
        try:
            joined = Rendezvous(store, size, options.timeout).join(rank)
        except Error as error:
            raise renumbered(error, global_ranks) from None
    else:
        records = Records(caller["prefix_store"])
        joined = _join_default_group(options, records)
        arguments = caller["backend"], caller["store"], caller["device_id"]
        group.request = Request(*arguments, backend_options, records)
    group.use(Member(joined, global_ranks))
    if isinstance(group, MixedGroup):
        group.add_backends(others, global_ranks, backend_options, caller["device_id"])
    return group


def _join_default_group(options: Any, records: Records) -> Joined:
    if _joining.handed_over:
        return _joining.handed_over.pop()
    rendezvous = Rendezvous(options.store, options.group_size, options.timeout, records)
    joined = rendezvous.join(options.group_rank)
    assert joined.invitation
    _records.ruled_out.add(joined.invitation.name)
    if joined.handle.origins():
        # It is a newcomer.
        joined, _ = _regrouping.settled(joined, records)
    return joined
