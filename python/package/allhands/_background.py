"""What a call that goes on in the background gives its caller, to wait for it."""

from collections.abc import Callable
from typing import Any, Generic, TypeVar

from . import _exit, _native
from ._errors import CancelledError

Result = TypeVar("Result", covariant=True)  # noqa: PLC0105 - it shows in signatures


class _Started:
    def __init__(self, transfer: _native.Transfer) -> None:
        self._transfer = transfer
        _exit.transfers.add(transfer)

    def wait(self, timeout: float | None = None) -> bool:
        """Whether it has finished within `timeout` seconds. If it failed, this raises."""
        return self._transfer.wait(timeout) is not None


class Pending(_Started, Generic[Result]):
    """A collective that goes on in the background. Leave its arrays alone until then."""

    def __init__(
        self, transfer: _native.Transfer, finish: Callable[[Any], Result]
    ) -> None:
        super().__init__(transfer)
        self._finish = finish

    def result(self) -> Result:
        """Waits, and returns what the blocking call would have."""
        return self._finish(self._transfer.result())


class Transfer(_Started):
    """A send or receive that goes on in the background. Leave its array alone until then."""

    def cancel(self) -> bool:
        """Cancels a receive that no message has matched, and says whether it is cancelled.

        If so, its array is free, `wait` raises `CancelledError`, and the message goes to a later
        receive. If not, the receive has finished when this returns. A send just goes on.
        """
        try:
            if self._transfer.cancel():
                self.wait()
        except CancelledError:
            return True
        return False
