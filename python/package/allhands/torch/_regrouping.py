"""Moves a rank from one default group to the next. `_recovery.py` then installs that group in torch.

The Rust crate forms the next group, and replaces a coordinator that has died. This module gives the group
a new store if the old store has died too.
"""

from dataclasses import replace

import torch.distributed as dist

from .. import _native
from .._communicator import Communicator
from .._errors import Error, JoinError
from . import _new_store, _records
from ._joining import Joined
from ._records import Records


def recovered(old: Joined, records: Records | None) -> Joined:
    # Survivors may have to wait for newcomers.
    if records and old.invitation and not records.try_to_publish(old.invitation):
        old.invitation = None
    try:
        return _successor(old, old.handle.recover())
    except JoinError:
        if old.invitation:
            # It may come back as a newcomer.
            _records.ruled_out.discard(old.invitation.name)
        raise


def admitted(old: Joined) -> Joined:
    return _successor(old, old.handle.admit())


def settled(
    joined: Joined, records: Records | None
) -> tuple[Joined, dist.Store | None]:
    """Readies a store for the new group's sub-groups, and returns it if it is a new one.

    Survivors and newcomers all call this, and recover again if one of them is lost meanwhile.
    """
    while True:
        comm, store = Communicator(joined.handle), None
        try:
            if comm.all_reduce_value(joined.invitation is None, max):
                joined.invitation = None
                store = _new_store.share(comm, joined.coordinator_host, joined.timeout)
            elif records and comm.rank == 0:
                records.forget_sub_groups()
            comm.barrier()
            return joined, store
        except (Error, dist.DistError) as error:
            # A fault of our own would only repeat itself.
            if isinstance(error, Error) and set(error.ranks) <= {comm.rank}:
                raise
            joined = recovered(joined, records)


def _successor(old: Joined, handle: _native.Handle) -> Joined:
    new, old.coordinator = replace(old, handle=handle), None
    address = handle.coordinator_address()
    if new.invitation and address and address != old.handle.coordinator_address():
        new.invitation = new.invitation.moved_to(address)
    return new
