"""`Pending`, with which a caller waits for the result of a call that runs in the background."""

from collections.abc import Callable
from typing import Any, Generic, TypeVar

from ._native import Transfer

Result = TypeVar("Result", covariant=True)  # noqa: PLC0105 - it shows in signatures


class Pending(Generic[Result]):
    """A call that runs in the background and has a result.

    Leave its arrays alone until it has finished.
    """

    def __init__(self, transfer: Transfer, finish: Callable[[Any], Result]) -> None:
        self._transfer, self._finish = transfer, finish

    def wait(self, timeout: float | None = None) -> bool:
        """Whether the call finished within `timeout` seconds. Raises the call's error, if any."""
        return self._transfer.wait(timeout)

    def cancel(self) -> bool:
        """As `Transfer.cancel`. A call that is not a receive just goes on."""
        return self._transfer.cancel()

    def result(self) -> Result:
        """Waits for the call, and returns what the blocking call would have returned."""
        self.wait()
        return self._finish(self._transfer._result())
