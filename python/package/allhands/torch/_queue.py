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
from time import monotonic

from ._alarm import new_alarm
from ._outcome import Job, Outcome

# How long the group's thread leaves a call to a waiter. That covers the end of a backward pass.
_STAND_BY_SECONDS = 0.001
# For calls that follow each other this closely, cancelling every alarm would cost more than letting
# one alarm ring now and then.
_RAPID_SECONDS = 0.0002


class CallQueue:
    def __init__(self) -> None:
        self.queued: deque[tuple[Job, Outcome]] = deque()
        # Held by whoever is making a call.
        self.turn = threading.RLock()
        self._runner: int | None = None
        self._last: Outcome | None = None
        self._interruption: BaseException | None = None
        # A program that was slow to wait for one call will probably be as slow with the next. The
        # group's thread then starts each call at once, until a waiter comes soon after its call.
        self._expects_waiter = True
        self._submitted_at, self._is_rapid = 0.0, False
        self._alarm, self._is_alarm_set = new_alarm(), False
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
            self._is_rapid = (now := monotonic()) - self._submitted_at < _RAPID_SECONDS
            self._last, self._submitted_at = outcome, now
            if not self._is_alarm_set:
                self._set_alarm(self._expects_waiter)
        return outcome

    def wait(
        self, outcome: Outcome, seconds: float | None, with_callbacks: bool
    ) -> None:
        """Waits for a call, and runs it on this thread if it can.

        A callback may wait for something that the waiter does next. So a waiter runs callbacks only
        if it waits for them too.
        """
        # A thread that is running a call cannot give up at a time limit.
        if seconds is None and not outcome.ran.is_set and not self._is_in_callback():
            self._expects_waiter = monotonic() - self._submitted_at < _STAND_BY_SECONDS
            self._attend(outcome, with_callbacks)
        if not (latch := outcome.called_back if with_callbacks else outcome.ran).is_set:
            self.hand_over()
            latch.wait(seconds)

    def hand_over(self) -> None:
        """Has the group's thread run the queued calls now, and not stand by for a waiter."""
        if self.queued:
            self._set_alarm(stands_by=False)

    def close(self) -> None:
        """Returns once the queued jobs are done."""
        self._is_open = False
        self._set_alarm(stands_by=False)
        if not self._is_in_callback():
            self._thread.join()

    def _attend(self, last: Outcome, with_callbacks: bool) -> None:
        """Runs the calls up to `last`, unless another thread is making a call."""
        # Ctrl-C may come just as the turn is taken, so taking it is inside the `try`.
        try:
            if self.turn.acquire(False):
                if not self._is_rapid:
                    self._is_alarm_set = False
                    self._alarm.cancel()
                self._catch_up(last, with_callbacks)
        finally:
            try:
                self.turn.release()
            except RuntimeError:
                pass
            if self.queued or not self._is_open:
                self._set_alarm(self._expects_waiter and self._is_open)

    def _set_alarm(self, stands_by: bool) -> None:
        self._is_alarm_set = True
        self._alarm.set(_STAND_BY_SECONDS if stands_by else 0)

    def _is_in_callback(self) -> bool:
        return self._runner == threading.get_ident()

    def _serve(self) -> None:
        is_open = True
        while is_open:
            self._alarm.wait()
            self._is_alarm_set, is_open = False, self._is_open
            if self.queued or not is_open:
                with self.turn:
                    self._expects_waiter &= not self.queued
                    self._catch_up()
        self._alarm.close()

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
