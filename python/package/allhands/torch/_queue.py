"""Runs a group's calls in the order in which they are made.

Whoever waits for a call runs it, after the calls that are ahead of it. The group's own thread runs the
calls that nobody has come to wait for.

A call that is made by a future's callback, as in DDP's hooks, runs at once and ahead of the queue. The
ranks may have queued different numbers of calls by then, so this is the only position on which they all
agree. That is why async calls wait here, and not in the engine's own queue. The engine starts a call
before the call ahead of it has ended, so nothing could be put between the two.
"""

import threading
from collections import deque
from contextlib import suppress
from queue import Empty, SimpleQueue

from ._outcome import Job, Outcome

# How long the group's thread leaves calls to a waiter. A program that makes call after call wakes the
# thread once in this time, so a shorter time would slow the program down.
_STAND_BY_SECONDS = 0.001


class CallQueue:
    def __init__(self) -> None:
        self.queued: deque[tuple[Job, Outcome]] = deque()
        # Held by whoever is making a call.
        self.turn = threading.RLock()
        self._runner: int | None = None
        self._last: Outcome | None = None
        self._interruption: BaseException | None = None
        # A program that has left one call to the group's thread will probably leave it the next too.
        # The thread then starts each call at once, until a waiter gets to a call first.
        self._expects_waiter = True
        # Whether the group's thread will look at the queue without another ring of the bell.
        self._is_awake = False
        self._bell: SimpleQueue[None] = SimpleQueue()
        self._is_open = True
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
            try:
                outcome.settle(job)
            except BaseException as raised:
                # torch keeps a callback's exception in a future, where Ctrl-C would lose its class.
                if self._is_in_callback():
                    self._interruption = raised
                raise
        else:
            self.queued.append((job, outcome))
            self._last = outcome
            if not self._is_awake:
                self._is_awake = True
                self._bell.put(None)
        return outcome

    def wait(
        self, outcome: Outcome, seconds: float | None, with_callbacks: bool
    ) -> None:
        """Waits for a call, and runs it on this thread if it can.

        A callback may wait for something that the waiter does next. So a waiter runs callbacks only
        if it waits for them too.
        """
        # A thread that is running a call cannot give up at a time limit.
        may_run = seconds is None and self.queued and not self._is_in_callback()
        if may_run and not outcome.ran.is_set and self.turn.acquire(False):
            try:
                self._expects_waiter = True
                self._catch_up(outcome, with_callbacks)
            finally:
                self.turn.release()
        if not (latch := outcome.called_back if with_callbacks else outcome.ran).is_set:
            self.hand_over()
            latch.wait(seconds)

    def hand_over(self) -> None:
        """Has the group's thread run the queued calls now, and not stand by for a waiter."""
        if self._expects_waiter:
            self._expects_waiter = False
            self._bell.put(None)

    def close(self) -> None:
        """Returns once the queued jobs are done."""
        self._is_open = False
        self._bell.put(None)
        if not self._is_in_callback():
            self._thread.join()

    def _is_in_callback(self) -> bool:
        return self._runner == threading.get_ident()

    def _serve(self) -> None:
        is_open = True
        while is_open:
            self._bell.get()
            if self._expects_waiter and self._is_open:
                with suppress(Empty):
                    self._bell.get(timeout=_STAND_BY_SECONDS)
            self._is_awake, is_open = False, self._is_open
            if self.queued or not is_open:
                with self.turn:
                    self._expects_waiter &= not self.queued
                    self._catch_up()

    def _catch_up(
        self, last: Outcome | None = None, with_callbacks: bool = True
    ) -> None:
        self._runner = threading.get_ident()
        try:
            while self.queued and not (last and last.ran.is_set):
                if not with_callbacks and self.queued[0][1].callbacks:
                    return
                job, outcome = self.queued.popleft()
                outcome.settle(job)
                if raised := self._interruption:
                    self._interruption = None
                    raise raised
        finally:
            self._runner = None
