"""What torch gets back from a call, to wait for it."""

from collections.abc import Callable
from concurrent import futures
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from .._errors import TimeoutError, UnsupportedError
from ._collectives import Tensors

# As torch spells "no timeout".
FOREVER = timedelta(0)


class Finished(dist.Work):
    """A call that has succeeded already."""

    def __init__(self, outputs: Tensors) -> None:
        super().__init__()
        self._outputs = outputs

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
        future: torch.futures.Future[Any] = torch.futures.Future()
        future.set_result(self._outputs)
        return future


class Running(Finished):
    """A call in the background. `finish` waits some seconds for it, and raises its error."""

    def __init__(
        self,
        outputs: Tensors,
        finish: Callable[[float | None], bool],
        source: int | None = None,
    ) -> None:
        super().__init__(outputs)
        self._finish, self._source = finish, source

    def _source_rank(self) -> int:
        if self._source is None:
            raise UnsupportedError("only a receive has a source")
        return self._source

    def wait(self, timeout: timedelta | None = FOREVER) -> bool:
        seconds = timeout.total_seconds() if timeout and timeout > FOREVER else None
        if not self._finish(seconds):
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

    def get_future(self) -> torch.futures.Future[Any]:
        raise UnsupportedError(
            "a send or receive has no future, as in Gloo; use wait()"
        )


class Queued(Running):
    """A collective in a group's lane."""

    def __init__(
        self,
        outputs: Tensors,
        outcome: futures.Future[None],
        interrupt: Callable[[BaseException], None],
    ) -> None:
        def finish(seconds: float | None) -> bool:
            try:
                error = outcome.exception(seconds)
            except futures.TimeoutError:
                return False
            except BaseException as raised:
                interrupt(raised)
                raise
            if error:
                raise error
            return True

        super().__init__(outputs, finish)
        self._outcome = outcome

    def get_future(self) -> torch.futures.Future[Any]:
        future: torch.futures.Future[Any] = torch.futures.Future()
        outputs = self._outputs

        def pass_on(outcome: futures.Future[None]) -> None:
            if error := outcome.exception():
                future.set_exception(error)
            else:
                future.set_result(outputs)

        self._outcome.add_done_callback(pass_on)
        # DistributedDataParallel waits for its futures in C++ as a backward pass ends, where
        # Ctrl-C does nothing and an exception loses its class. So we wait just before it does.
        if torch._C._current_graph_task_id() != -1:
            torch.autograd.Variable._execution_engine.queue_callback(self.synchronize)
        return future
