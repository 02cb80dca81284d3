"""Takes a rank from one default group to the next, short of telling torch.

The coordinator forms the next group. If it has died with its rank, the survivors first choose a
new one through the store.
"""

from dataclasses import replace

import torch.distributed as dist

from .. import _native
from .._communicator import Communicator
from .._errors import CoordinatorLostError, Error, JoinError
from . import _addresses, _hosting, _new_store, _records
from ._joining import Joined
from ._records import Records


def recovered(old: Joined, records: Records | None) -> Joined:
    if not (records and old.invitation):
        return _successor(old, old.handle.recover())
    try:
        new = _successor(old, _recover_hosted(old, records))
        if not records.claim_succession(old.handle.group_id(), new.handle.group_id()):
            raise JoinError(
                "this rank was dropped, as its group has gone on without it"
            )
    except dist.DistError as error:
        raise CoordinatorLostError(
            "cannot recover, as PyTorch's store is gone. To outlive the rank that serves it, "
            "start the job with `allhands run --min-ranks`, or set ALLHANDS_TORCH_COORDINATOR "
            "to the address of an `allhands coordinator`"
        ) from error
    except JoinError:
        # It may come back as a newcomer.
        _records.ruled_out.discard(old.invitation.name)
        raise
    return new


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
            if joined.external_host:
                store = _new_store.share(comm, joined.external_host, joined.timeout)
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
    return new


def _recover_hosted(old: Joined, records: Records) -> _native.Handle:
    store_host, replacement = _addresses.host_of(records.store), None
    size = old.handle.place()[2]
    # Each attempt but the last has cost a rank.
    for attempts_left in reversed(range(size + 1)):
        assert old.invitation
        if old.coordinator:
            # Survivors may have to wait for newcomers.
            records.publish(old.invitation)
        try:
            return old.handle.recover_hosted(replacement)
        except CoordinatorLostError:
            if not attempts_left:
                raise
        # Each is ready to serve, so that nobody has to wait for the one who is chosen.
        coordinator, candidate = _hosting.start_coordinator(
            size, old.invitation.token, old.invitation.is_local, store_host
        )
        old.invitation = records.elect(old.invitation, candidate)
        _records.ruled_out.add(old.invitation.name)
        is_ours = old.invitation == candidate
        old.coordinator = coordinator if is_ours else None
        replacement = old.invitation.address(store_host, is_ours), old.coordinator
        del coordinator
    raise AssertionError("the last attempt returns or raises")
