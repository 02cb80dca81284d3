"""An alarm that one thread sleeps on, and that other threads set and cancel.

On Linux the kernel keeps the time, so an alarm that is cancelled never wakes the sleeper. That matters
on a busy machine, where each wake-up of a Python thread takes the GIL from the training step.
"""

import ctypes
import os
import sys
import threading
import time
from functools import cache

_NANOSECONDS = 1_000_000_000
# C's `itimerspec`: a period and a delay, each in seconds and nanoseconds.
_Times = ctypes.c_long * 4
_NEVER = _Times()


class PortableAlarm:
    def __init__(self) -> None:
        self._due: float | None = None
        self._changed = threading.Condition()

    def set(self, seconds: float) -> None:
        with self._changed:
            self._due = time.monotonic() + seconds
            self._changed.notify()

    def cancel(self) -> None:
        self._due = None

    def wait(self) -> None:
        with self._changed:
            while (due := self._due) is None or due > time.monotonic():
                self._changed.wait(due and due - time.monotonic())
            self._due = None

    def close(self) -> None:
        """It holds nothing of the system's."""


class KernelAlarm:
    """Python has functions for a `timerfd` only from 3.13."""

    def __init__(self) -> None:
        # Calls through a `PyDLL` keep the GIL.
        library = ctypes.PyDLL(None, use_errno=True)
        self._set_time = library.timerfd_settime
        self._file = library.timerfd_create(time.CLOCK_MONOTONIC, os.O_CLOEXEC)
        if self._file < 0:
            raise OSError(number := ctypes.get_errno(), os.strerror(number))

    def set(self, seconds: float) -> None:
        self._set_time(self._file, 0, _times(seconds), None)

    def cancel(self) -> None:
        self._set_time(self._file, 0, _NEVER, None)

    def wait(self) -> None:
        os.read(self._file, 8)

    def close(self) -> None:
        """Setting or cancelling the alarm afterwards does nothing."""
        file, self._file = self._file, -1
        os.close(file)


@cache
def _times(seconds: float) -> ctypes.Array[ctypes.c_long]:
    # A delay of zero would cancel the alarm.
    return _Times(0, 0, *divmod(int(seconds * _NANOSECONDS) or 1, _NANOSECONDS))


def new_alarm() -> PortableAlarm | KernelAlarm:
    return KernelAlarm() if sys.platform == "linux" else PortableAlarm()
