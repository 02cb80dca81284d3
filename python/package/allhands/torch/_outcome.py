"""How a queued call ends.

`concurrent.futures.Future` does more, in Python that a training step runs with cold caches. It also
wakes a waiter before its callbacks have run, so that the two threads take turns at the GIL.
"""

import logging
import threading
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import TypeAlias

Job: TypeAlias = Callable[[], None]


class Outcome:
    __slots__ = "_callbacks", "_is_over", "_pending", "_settler", "error"

    def __init__(self) -> None:
        self.error: Exception | None = None
        self._callbacks: deque[Job] = deque()
        # The thread that has run the job, once it has.
        self._settler: int | None = None
        self._is_over = False
        self._pending = threading.Lock()
        self._pending.acquire()

    def settle(self, job: Job) -> None:
        """Runs the job and then the callbacks."""
        try:
            job()
        except Exception as error:  # noqa: BLE001 - its waiter raises it
            self.error = error
        except BaseException:
            self.error = RuntimeError("the call was interrupted")
            raise
        finally:
            self._settler = threading.get_ident()
            try:
                self._call_back()
            finally:
                self._is_over = True
                self._pending.release()

    @property
    def has_run(self) -> bool:
        return self._settler is not None

    def then(self, callback: Job) -> None:
        if self.has_run:
            callback()
        else:
            self._callbacks.append(callback)
            # The job may have ended meanwhile.
            if self.has_run:
                self._call_back()

    def wait(self, seconds: float | None) -> bool:
        """Whether the job and its callbacks have run in time. A callback does not wait for itself."""
        if self._is_over or self._settler == threading.get_ident():
            return True
        limit = -1 if seconds is None else min(seconds, threading.TIMEOUT_MAX)
        if self._pending.acquire(timeout=limit):
            self._pending.release()
        return self._is_over

    def _call_back(self) -> None:
        # Two threads may be taking them.
        with suppress(IndexError):
            while self._callbacks:
                callback = self._callbacks.popleft()
                try:
                    callback()
                except Exception:
                    logging.getLogger("allhands").exception("a callback has failed")
