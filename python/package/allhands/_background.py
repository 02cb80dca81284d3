"""`Pending` and `Transfer`, with which a caller waits for a call that runs in the background."""

from collections.abc import Callable
from typing import Any, Generic, TypeVar

from . import _native
from ._errors import CancelledError
from ._status import MessageStatus

Result = TypeVar("Result", covariant=True)  # noqa: PLC0105 - it shows in signatures


class _Started:
    def __init__(
        self, transfer: _native.Transfer, status: MessageStatus | None = None
    ) -> None:
        self._transfer, self._status = transfer, status

    def wait(self, timeout: float | None = None) -> bool:
        """Whether the call finished within `timeout` seconds. Raises the call's error, if any."""
        found = self._transfer.status(timeout)
        if found is not None and self._status is not None:
            self._status._fill(found)
        return found is not None

    def cancel(self) -> bool:
        """Cancels a receive that no message has matched, and says whether it is cancelled.

        If the receive is cancelled, its array is free, `wait` raises `CancelledError`, and the
        message goes to a later receive. Otherwise the receive has finished when this returns. A
        call that is not a receive just goes on.
        """
        try:
            if self._transfer.cancel():
                self.wait()
        except CancelledError:
            return True
        return False


class Pending(_Started, Generic[Result]):
    """A call that runs in the background and has a result.

    Leave its arrays alone until it has finished.
    """

    def __init__(
        self,
        transfer: _native.Transfer,
        finish: Callable[[Any], Result],
        status: MessageStatus | None = None,
    ) -> None:
        super().__init__(transfer, status)
        self._finish = finish

    def result(self) -> Result:
        """Waits for the call, and returns what the blocking call would have returned."""
        self.wait()
        return self._finish(self._transfer.result())


class Transfer(_Started):
    """A send or receive that runs in the background.

    Leave its array alone until it has finished.
    """
