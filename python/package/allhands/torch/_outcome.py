"""The outcome of a queued call, which a caller can wait for or add callbacks to.

`concurrent.futures.Future` would serve, but it runs more Python code. That is slow in a training step,
which has just pushed that code out of the processor's caches.
"""

import logging
import threading
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import TypeAlias

Job: TypeAlias = Callable[[], None]


class Latch:
    """A lighter `threading.Event`, which is set once."""

    __slots__ = "_unset", "is_set"

    def __init__(self) -> None:
        self.is_set, self._unset = False, threading.Lock()
        self._unset.acquire()

    def set(self) -> None:
        self.is_set = True
        self._unset.release()

    def wait(self, seconds: float | None) -> bool:
        limit = -1 if seconds is None else min(seconds, threading.TIMEOUT_MAX)
        if not self.is_set and self._unset.acquire(timeout=limit):
            self._unset.release()
        return self.is_set


class Outcome:
    __slots__ = "callbacks", "called_back", "error", "ran"

    def __init__(self) -> None:
        self.error: Exception | None = None
        self.callbacks: deque[Job] = deque()
        self.ran, self.called_back = Latch(), Latch()

    def settle(self, job: Job) -> None:
        """Runs the job and then the callbacks."""
        try:
            job()
        except Exception as error:  # noqa: BLE001 - its waiter raises it
            # A traceback would hold the waiter's frames, and they hold this outcome through DDP's C++,
            # in a cycle that Python cannot collect.
            error.__traceback__ = error.__context__ = error.__cause__ = None
            self.error = error
        except BaseException:
            self.error = RuntimeError("the call was interrupted")
            raise
        finally:
            self.ran.set()
            try:
                self._call_back()
            finally:
                self.called_back.set()

    def then(self, callback: Job) -> None:
        if self.ran.is_set:
            callback()
        else:
            self.callbacks.append(callback)
            # The job may have ended meanwhile.
            if self.ran.is_set:
                self._call_back()

    def _call_back(self) -> None:
        # Two threads may be taking them.
        with suppress(IndexError):
            while self.callbacks:
                callback = self.callbacks.popleft()
                try:
                    callback()
                except Exception:
                    logging.getLogger("allhands").exception("a callback has failed")
