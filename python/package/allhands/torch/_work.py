"""The `Work` objects that our calls return to torch, with which it waits for them."""

import copy
import sys
from collections.abc import Callable
from datetime import timedelta
from typing import TYPE_CHECKING, Any, Self, cast

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import WorkResult  # type: ignore[attr-defined]

from .._errors import Error, TimeoutError, UnsupportedError
from ._compiling import never_compiled
from ._holding import held
from ._outcome import Job
from ._tensors import Tensors

if TYPE_CHECKING:
    from ._member import Member

# As torch spells "no timeout".
FOREVER = timedelta(0)

# The functions of Python from which DDP's C++ runs a communication hook. The second is for `Join`.
_HOOK_RUNNERS = "_engine_run_backward", "_match_all_reduce_for_bwd_pass"


@never_compiled
class Finished(dist.Work):
    """A call that has succeeded already."""

    def __init__(self, outputs: Tensors) -> None:
        super().__init__()
        self._outputs = outputs

    def yielding(self, outputs: Tensors) -> Self:
        """For a call whose result includes tensors that it only reads."""
        self._outputs = outputs
        return self

    def wait(self, timeout: timedelta | None = FOREVER) -> bool:
        return True

    def is_completed(self) -> bool:
        return True

    def exception(self) -> BaseException | None:
        return None

    def is_success(self) -> bool:
        return self.is_completed() and self.exception() is None

    def synchronize(self) -> None:
        self.wait()

    def result(self) -> Tensors:
        self.wait()
        return self._outputs

    def get_future(self) -> torch.futures.Future[Any]:
        future = self._new_future()
        future.set_result(self._outputs)
        return future

    def get_future_result(self) -> torch.futures.Future[int]:
        """A future of the number of a `WorkResult`. It does not raise the call's error."""
        future: torch.futures.Future[int] = torch.futures.Future()
        self._when_ended(lambda error: future.set_result(_result_number(error)))
        return future

    def boxed(self) -> Any:
        return held(self).boxed()

    def _when_ended(self, tell: Callable[[Exception | None], None]) -> None:
        tell(None)

    def _new_future(self) -> torch.futures.Future[Any]:
        # Told of the devices, it orders its callbacks' kernels before those of its waiters.
        devices = {tensor.device for tensor in self._outputs if tensor.is_cuda}
        return torch.futures.Future(devices=list(devices))


@never_compiled
class Running(Finished):
    """A call in the background."""

    _timeout = FOREVER

    def _finish(self, seconds: float | None) -> bool:
        """Waits so long for the call, says whether it has ended, and raises its error."""
        raise NotImplementedError

    def wait(self, timeout: timedelta | None = FOREVER) -> bool:
        return self._wait(self._finish, timeout)

    def _wait(
        self, finish: Callable[[float | None], bool], timeout: timedelta | None = None
    ) -> bool:
        limit = timeout if timeout and timeout > FOREVER else self._timeout
        seconds = limit.total_seconds() if limit else None
        if not finish(seconds):
            raise TimeoutError(f"the call has not finished in {seconds} s, and goes on")
        return True

    def is_completed(self) -> bool:
        try:
            return self._finish(0)
        except Exception:  # noqa: BLE001 - `wait` raises it
            return True

    def exception(self) -> BaseException | None:
        try:
            self._finish(0)
        except Exception as error:  # noqa: BLE001 - it is the answer
            return error
        return None


@never_compiled
class Message(Running):
    """A send or receive. `poll` waits some seconds for it, and then gives the sender's rank."""

    def __init__(
        self, tensor: torch.Tensor, poll: Callable[[float | None], int | None]
    ) -> None:
        super().__init__([tensor])
        self._poll = poll
        self._listeners: list[Callable[[Exception | None], None]] = []

    def _finish(self, seconds: float | None) -> bool:
        try:
            has_ended = self._poll(seconds) is not None
        except Error as error:
            while self._listeners:
                self._listeners.pop()(error)
            raise
        while has_ended and self._listeners:
            self._listeners.pop()(None)
        return has_ended

    def _when_ended(self, tell: Callable[[Exception | None], None]) -> None:
        """As in Gloo, the end of a message is noticed only by `wait` or `is_completed`."""
        self._listeners.append(tell)
        self.is_completed()

    def source_rank(self) -> int:
        if (source := self._poll(0)) is None:
            raise UnsupportedError("a message has no source until it has arrived")
        return source

    _source_rank = source_rank

    def get_future(self) -> torch.futures.Future[Any]:
        raise UnsupportedError(
            "a send or receive has no future, as in Gloo; use wait()"
        )


@never_compiled
class Queued(Running):
    """A collective in a group's queue.

    It raises copies of its error. A traceback on the original would lead back here through DDP's C++,
    in a cycle that Python cannot collect.
    """

    def __init__(
        self, outputs: Tensors, member: "Member", job: Job, timeout: timedelta = FOREVER
    ) -> None:
        super().__init__(outputs)
        self._member, self._timeout = member, timeout
        self._outcome = member.queue.submit(job)

    def _finish(self, seconds: float | None, with_callbacks: bool = False) -> bool:
        outcome = self._outcome
        try:
            self._member.queue.wait(outcome, seconds, with_callbacks)
        except BaseException as raised:
            self._member.interrupt(raised)
            raise
        if not outcome.ran.is_set:
            return False
        if outcome.error:
            raise copy.copy(outcome.error)
        return True

    def _when_ended(self, tell: Callable[[Exception | None], None]) -> None:
        outcome = self._outcome
        outcome.then(lambda: tell(outcome.error))
        self._member.queue.hand_over()

    def get_future(self) -> torch.futures.Future[Any]:
        is_in_backward, outputs = torch._C._current_graph_task_id() != -1, self._outputs
        if outputs and outputs[0].dtype == torch.float16:
            caller = sys._getframe().f_back
            if caller.f_code.co_name in _HOOK_RUNNERS if caller else is_in_backward:
                # DDP's built-in FP16_COMPRESS hook insists on a C++ list of tensors. Python can
                # put one only in a future that is complete already, and only this way.
                return cast("torch.futures.Future[Any]", torch._C.fork(self.result))
        future, outcome = self._new_future(), self._outcome

        def pass_on() -> None:
            if outcome.error:
                future.set_exception(copy.copy(outcome.error))
            else:
                future.set_result(outputs)

        def end_backward() -> None:
            # A hook's callbacks may make calls of their own.
            self._wait(lambda seconds: self._finish(seconds, with_callbacks=True))
            if error := self._member.latest_error:
                raise copy.copy(error)

        outcome.then(pass_on)
        # DistributedDataParallel waits for its futures in C++ as a backward pass ends, where
        # Ctrl-C does nothing and an exception loses its class. So we wait just before it does.
        if is_in_backward:
            torch.autograd.Variable._execution_engine.queue_callback(end_backward)
        else:
            self._member.queue.hand_over()
        return future


def _result_number(error: Exception | None) -> int:
    if error is None:
        return int(WorkResult.SUCCESS.value)
    is_timeout = isinstance(error, TimeoutError)
    return int((WorkResult.TIMEOUT if is_timeout else WorkResult.COMM_ERROR).value)
