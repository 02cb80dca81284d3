"""This process's place in one of torch's groups, from joining to leaving.

torch makes a sub-group on its members alone, so it cannot be a `split`. Each is a group of its
own, with its coordinator in the process of its first rank.
"""

import os
import sys
import time
from collections.abc import Callable
from datetime import timedelta
from weakref import WeakSet

import torch
import torch.distributed as dist

from .. import _exit, _native, _settings
from .._communicator import Communicator
from .._errors import Error, InvalidInputError, describe, describe_failure
from . import _hosting
from ._collectives import Tensors
from ._lane import Lane
from ._meeting import Meeting
from ._tensors import BadArgument, check_device, fill, flat
from ._work import Finished, Queued, Running

# The range of the crate's timeouts.
_SHORTEST, _LONGEST = timedelta(milliseconds=1), timedelta(days=365)

# Rank 0 may serve the store, which closes a moment after its group. Ranks that made a new group
# at once would connect to the old store.
_STORE_CLOSING_SECONDS = 0.05

_members: list["Member"] = []


class Member:
    def __init__(
        self,
        store: dist.Store,
        rank: int,
        size: int,
        timeout: timedelta,
        global_ranks: list[int],
    ) -> None:
        self._global_ranks = global_ranks or list(range(size))
        timeout = min(max(timeout, _SHORTEST), _LONGEST)
        defaults = dict.fromkeys(
            ["ALLHANDS_JOIN_TIMEOUT", "ALLHANDS_CALL_TIMEOUT"],
            str(timeout.total_seconds()),
        )
        chosen = {key: it for key, it in _settings.ambient_variables().items() if it}
        try:
            meeting = Meeting(store, size, timeout.total_seconds())
            invitation = meeting.attend(rank) if rank else meeting.host()
            place: dict[str, _settings.Setting] = {
                "coordinator": invitation.address,
                "token": invitation.token,
                "world_size": size,
                "rank": rank,
            }
            self._handle = _native.Handle.join(
                _settings.layers(defaults | chosen, place)
            )
        except Error as error:
            raise self._renumbered(error) from None
        self._coordinator = invitation.coordinator
        self._comm = Communicator(self._handle)
        self._lane = Lane()
        self._transfers: WeakSet[_native.Transfer] = WeakSet()
        self._outlives_store = rank > 0 and not global_ranks and meeting.store_is_served
        _members.append(self)

    def call(
        self,
        name: str,
        is_async: bool,
        inputs: Tensors,
        outputs: Tensors,
        collective: Callable[[Communicator], None],
    ) -> Finished:
        if self._handle.is_inherited:
            # This raises. The lane's thread is not in a forked child, and its lock may be held.
            self._handle.place()
        if is_async:
            # At once, since the caller may never wait.
            self._guard(name, self._comm, lambda _: _check_devices(inputs + outputs))
            comm = Communicator(self._handle.here())
            outcome = self._lane.submit(lambda: self._guard(name, comm, collective))
            return Queued(outputs, outcome, self._interrupt)
        try:
            self._lane.run(lambda: self._guard(name, self._comm, collective))
        except BaseException as raised:
            if not isinstance(raised, Error):
                self._interrupt(raised)
            raise
        return Finished(outputs)

    def transfer(
        self, tensor: torch.Tensor, peer: int, tag: int, is_receive: bool
    ) -> Running:
        """Starts a send or receive, which keeps no order with the collectives."""
        try:
            values = flat(tensor)
        except BadArgument as fault:
            own = self._global_ranks[self._comm.rank]
            raise InvalidInputError(str(fault), [own]) from None
        start = self._comm.start_receive if is_receive else self._comm.start_send
        transfer = start(values, peer, tag)
        self._transfers.add(transfer._transfer)
        needs_copy = is_receive and not tensor.is_contiguous()

        def finish(seconds: float | None) -> bool:
            nonlocal needs_copy
            try:
                is_done = transfer.wait(seconds)
            except Error as error:
                raise self._renumbered(error) from None
            if is_done and needs_copy:
                needs_copy = False
                fill([tensor], values)
            return is_done

        return Running([tensor], finish, source=peer if is_receive else None)

    def abort(self, reason: str) -> None:
        self._comm.abort(reason)

    def leave(self) -> None:
        """Finishes the queued calls. As in Gloo, it does not wait for the other ranks."""
        if self not in _members:
            return
        # This is a `finally`, and the other ranks may never make the calls that are queued.
        if self._lane.is_busy and (failure := describe_failure(sys.exception())):
            self.abort(failure)
        self._lane.close()
        for transfer in list(self._transfers):
            transfer.leave()
        self._handle.leave()
        _members.remove(self)
        if self._coordinator:
            _hosting.linger(self._coordinator)
        if self._outlives_store:
            time.sleep(_STORE_CLOSING_SECONDS)

    def _guard(
        self, name: str, comm: Communicator, work: Callable[[Communicator], None]
    ) -> None:
        try:
            try:
                work(comm)
            except BadArgument as fault:
                comm._handle.refuse(name, str(fault))
        except Error as error:
            raise self._renumbered(error) from None
        except Exception as error:
            # The call may not have been made, and then this rank is out of step.
            self._interrupt(error)
            raise

    def _interrupt(self, raised: BaseException) -> None:
        self.abort(f"it was interrupted by {describe(raised)}")

    def _renumbered(self, error: Error) -> Error:
        """With torch's global ranks, which in a sub-group differ from those in its text."""
        pairs = [(rank, self._global_ranks[rank]) for rank in error.ranks]
        if all(ours == theirs for ours, theirs in pairs):
            return error
        key = ", ".join(
            f"rank {ours} is global rank {theirs}" for ours, theirs in pairs
        )
        ranks = sorted(theirs for _, theirs in pairs)
        return type(error)(f"{error} (in this sub-group, {key})", ranks)


def _check_devices(tensors: list[torch.Tensor]) -> None:
    for tensor in tensors:
        check_device(tensor)


def _leave_all() -> None:
    for member in _members[::-1]:
        member.leave()
    _hosting.outlast_all()


_exit.wrap_ups.append(_leave_all)
os.register_at_fork(after_in_child=_members.clear)
