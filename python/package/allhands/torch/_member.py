"""This process's membership of one of torch's groups: it makes the calls, and leaves at the end."""

import copy
import os
import sys
from collections.abc import Callable
from datetime import timedelta
from functools import partial
from types import FrameType

import torch
from torch import Tensor
from torch._C import _increment_version

from .. import _exit, _native
from .._communicator import Communicator
from .._errors import Error, InvalidInputError, describe, describe_failure
from .._messages import ANY_SOURCE
from . import _hosting, _profiling, _staging
from ._collectives import SUM, Collective, all_reduce
from ._joining import Joined, clamped
from ._payload import Payload
from ._queue import CallQueue
from ._resizing import ResizeGuard
from ._staging import Staging
from ._tensors import BadArgument, Tensors, are_plain, check_device, unwrapped
from ._work import FOREVER, Finished, Message, Queued

_members: list["Member"] = []


class Member:
    def __init__(self, joined: Joined, global_ranks: list[int] | None = None) -> None:
        self.joined, self.timeout, self._handle = joined, joined.timeout, joined.handle
        self._comm = Communicator(self._handle)
        self.rank, self.size = self._comm.rank, self._comm.world_size
        self.global_ranks = global_ranks or list(range(self.size))
        self.calls_made = 0
        self.latest_error: Error | None = None
        self.queue = CallQueue()
        _members.append(self)

    def call(
        self,
        collective: Collective,
        is_async: bool,
        outputs: Tensors,
        inputs: Tensors,
        arguments: tuple[object, ...] = (),
        timeout: timedelta = FOREVER,
    ) -> Finished:
        if self._handle.is_inherited:
            # This raises. The queue's thread is not in a forked child, and its lock may be held.
            self._handle.place()
        name = collective.__name__.removesuffix("_single")
        written, read, staging = self._prepare(outputs, inputs)
        comm, self.latest_error, guard = self._comm, None, None
        if is_async:
            if written is not outputs:
                # At once, since the caller may never wait.
                unstaged = (it for it in written + read if not _staging.is_needed(it))
                self._guard(name, comm._handle, lambda: [*map(check_device, unstaged)])
            comm = Communicator(self._handle.here())
            guard = ResizeGuard(written if read is written else written + read)
        span = _profiling.Span(name, read) if _profiling.is_on() else None

        def work() -> None:
            try:
                if staging and self.queue.is_own_thread:
                    staging.make_device_current()
                on_host = staging.copy_in() if staging else (written, read)
                collective(comm, *on_host, *arguments)
                if staging:
                    staging.copy_back()
            finally:
                if guard:
                    guard.end()
                if span:
                    span.end()

        if is_async:
            return Queued(
                outputs, self, lambda: self._guard(name, comm._handle, work), timeout
            )
        try:
            self.queue.run(lambda: self._guard(name, comm._handle, work))
        except BaseException as raised:
            if not isinstance(raised, Error):
                self.interrupt(raised)
            raise
        return Finished(outputs)

    def sum_at_once(self, tensors: Tensors, caller: FrameType | None) -> bool:
        """The short path of a blocking sum of one plain tensor. If it returns false, `call` must do it."""
        queue, tensor = self.queue, tensors[0]
        is_plain = type(tensor) is Tensor and not _profiling.is_on()
        if not is_plain or queue.queued or not queue.turn.acquire(False):
            return False
        try:
            self.latest_error = None
            _increment_version(tensors)
            is_done = self._handle.sum_tensor(tensor, caller)
        except Error as error:
            self.calls_made += 1
            raise self._noted(error) from None
        except BaseException as raised:
            self.interrupt(raised)
            raise
        finally:
            queue.turn.release()
        self.calls_made += is_done
        return is_done

    def sum_later(self, tensors: Tensors) -> Queued | None:
        """The short path of an async sum of one plain tensor. If it returns None, `call` must do it."""
        tensor = tensors[0]
        is_plain = are_plain(tensors) and not tensor.is_sparse
        if not is_plain or _profiling.is_on() or self._handle.is_inherited:
            return None
        self.latest_error = None
        self.calls_made += 1
        _increment_version(tensors)
        handle, guard = self._handle.here(), ResizeGuard(tensors)

        def work() -> None:
            try:
                if not handle.sum_tensor(tensor, None):
                    all_reduce(Communicator(handle), tensors, tensors, SUM)
            finally:
                guard.end()

        return Queued(tensors, self, partial(self._guard, "all_reduce", handle, work))

    def send(self, tensor: torch.Tensor, to: int, tag: int) -> Message:
        return self._transfer("send", [], [tensor], self._handle.start_send, to, tag)

    def receive(self, tensor: torch.Tensor, source: int | None, tag: int) -> Message:
        name, peer = (
            ("recvAnySource", ANY_SOURCE) if source is None else ("recv", source)
        )
        return self._transfer(name, [tensor], [], self._handle.start_receive, peer, tag)

    def set_timeout(self, timeout: timedelta) -> None:
        self.timeout = clamped(timeout)
        self._handle.set_call_timeout(self.timeout)

    def abort(self, reason: str) -> None:
        self._comm.abort(reason)

    def leave(self) -> None:
        """Finishes the queued calls. As in Gloo, it does not wait for the other ranks."""
        if self not in _members:
            return
        # This is a `finally`, and the other ranks may never make the calls that are queued.
        if self.queue.is_busy and (failure := describe_failure(sys.exception())):
            self.abort(failure)
        self.queue.close()
        # The sub-groups would keep this rank in the job, and the coordinator would wait for it.
        self.leave_sub_groups()
        self._handle.leave()
        _members.remove(self)
        if coordinator := self.joined.coordinator:
            _hosting.linger(coordinator)

    def leave_sub_groups(self) -> None:
        for member in [it for it in _members if it.joined.parent is self._handle]:
            member.leave()

    def explained(self, error: Error) -> Error:
        return error if self.joined.parent else renumbered(error, self.global_ranks)

    def _prepare(
        self, outputs: Tensors, inputs: Tensors
    ) -> tuple[Tensors, Tensors, Staging | None]:
        """Returns them as plain tensors, in the same lists if they are plain and in host memory.

        It counts the outputs as changed.
        """
        staging = None
        written, read = outputs, inputs
        if not are_plain(outputs + inputs):
            try:
                plain = {id(it): unwrapped(it) for it in outputs + inputs}
            except BadArgument as fault:
                raise self._own_fault(fault) from None
            written, read = ([plain[id(it)] for it in its] for its in (outputs, inputs))
            # A wrapper has a count of its own.
            _increment_version(written)
            if any(map(_staging.is_needed, plain.values())):
                staging = Staging(written, read)
        # We write behind autograd's back. This makes it refuse a saved tensor that has changed.
        _increment_version(outputs)
        self.calls_made += 1
        return written, read, staging

    def _transfer(
        self,
        name: str,
        outputs: Tensors,
        inputs: Tensors,
        start: Callable[..., _native.Transfer],
        *arguments: object,
    ) -> Message:
        """Starts a send or receive, which keeps no order with the collectives."""
        written, read, staging = self._prepare(outputs, inputs)
        try:
            if staging:
                written, read = staging.copy_in()
            (tensor,) = written + read
            payload = Payload(tensor)
        except BadArgument as fault:
            raise self._own_fault(fault) from None
        span = _profiling.Span(name, [tensor]) if _profiling.is_on() else None
        transfer = start(payload.values, *arguments)
        source = None

        def poll(seconds: float | None) -> int | None:
            nonlocal source
            if source is not None:
                return source
            try:
                if (status := transfer.status(seconds)) is None:
                    return None
                sender = status[0]
                payload.guard.end()
                if written:
                    # `explained` renumbers an error only in a sub-group with its own coordinator.
                    ranks = (
                        self.global_ranks if self.joined.parent else range(self.size)
                    )
                    payload.deliver(ranks[sender], ranks[self.rank])
            except Error as error:
                payload.guard.end()
                raise self.explained(error) from None
            try:
                if staging:
                    staging.copy_back()
            except BadArgument as fault:
                raise self._own_fault(fault) from None
            if span:
                span.end()
            source = sender
            return source

        return Message((outputs + inputs)[0], poll)

    def _guard(
        self, name: str, handle: _native.Handle, work: Callable[[], object]
    ) -> None:
        try:
            try:
                work()
            except BadArgument as fault:
                handle.refuse(name, str(fault))
        except Error as error:
            raise self._noted(error) from None
        except Exception as error:
            # The call may not have been made, and then this rank is out of step.
            self.interrupt(error)
            raise

    def _noted(self, error: Error) -> Error:
        explained = self.explained(error)
        self.latest_error = copy.copy(explained)
        return explained

    def interrupt(self, raised: BaseException) -> None:
        self.abort(f"it was interrupted by {describe(raised)}")

    def _own_fault(self, fault: BadArgument) -> Error:
        """For a call that is refused before anything is sent, and leaves the group as it is."""
        return InvalidInputError(str(fault), [self.global_ranks[self.rank]])


def renumbered(error: Error, global_ranks: list[int]) -> Error:
    """Gives an error torch's global ranks. A sub-group with its own coordinator numbers its ranks from 0."""
    pairs = [(rank, global_ranks[rank]) for rank in error.ranks]
    if all(ours == theirs for ours, theirs in pairs):
        return error
    key = ", ".join(f"rank {ours} is global rank {theirs}" for ours, theirs in pairs)
    ranks = sorted(theirs for _, theirs in pairs)
    return type(error)(f"{error} (in this sub-group, {key})", ranks)


def _leave_all() -> None:
    for member in _members[::-1]:
        member.leave()
    _hosting.outlast_all()


_exit.wrap_ups.append(_leave_all)
os.register_at_fork(after_in_child=_members.clear)
