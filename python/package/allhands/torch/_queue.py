"""Runs a group's calls in the order in which they are made.

Async calls run on the group's own thread, and blocking calls on the caller's thread.

A call that is made by a future's callback, as in DDP's hooks, runs at once and ahead of the queue. The
ranks may have queued different numbers of calls by then, so this is the only position on which they all
agree. That is why async calls wait here, and not in the engine's own queue. The engine starts a call
before the call ahead of it has ended, so nothing could be put between the two.
"""

import threading
from collections import deque
from queue import SimpleQueue

from ._outcome import Job, Outcome


class CallQueue:
    def __init__(self) -> None:
        self.queued: deque[tuple[Job, Outcome]] = deque()
        # Held by whoever is making a call.
        self.turn = threading.RLock()
        self._runner: int | None = None
        self._last: Outcome | None = None
        self._bell: SimpleQueue[bool] = SimpleQueue()
        # An exit hook ends this thread, and Python runs that hook only after its non-daemon threads have ended.
        self._thread = threading.Thread(
            target=self._serve, name="allhands", daemon=True
        )
        self._thread.start()

    @property
    def is_busy(self) -> bool:
        return self._last is not None and not self._last.ran.is_set

    @property
    def is_own_thread(self) -> bool:
        return threading.get_ident() == self._thread.ident

    def run(self, job: Job) -> None:
        """Runs `job` here and now, after those that are queued. That spares two wake-ups."""
        with self.turn:
            if self.queued and not self._is_in_callback():
                self._catch_up()
            job()

    def submit(self, job: Job) -> Outcome:
        outcome = Outcome()
        if self._is_in_callback() or not self._thread.is_alive():
            outcome.settle(job)
        else:
            self.queued.append((job, outcome))
            self._last = outcome
            self._bell.put(True)
        return outcome

    def close(self) -> None:
        """Returns once the queued jobs are done."""
        self._bell.put(False)
        if not self._is_in_callback():
            self._thread.join()

    def _is_in_callback(self) -> bool:
        return self._runner == threading.get_ident()

    def _serve(self) -> None:
        while self._bell.get():
            with self.turn:
                self._catch_up()

    def _catch_up(self) -> None:
        self._runner = threading.get_ident()
        try:
            while self.queued:
                job, outcome = self.queued.popleft()
                outcome.settle(job)
        finally:
            self._runner = None
