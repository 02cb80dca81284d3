"""Runs a group's calls in the order made: async ones on a thread, others on the caller's."""

import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from queue import SimpleQueue
from typing import TypeAlias

Job: TypeAlias = Callable[[], None]


class Lane:
    def __init__(self) -> None:
        self._queued: deque[tuple[Job, Future[None]]] = deque()
        self._turn = threading.RLock()
        self._runner: int | None = None
        self._bell: SimpleQueue[bool] = SimpleQueue()
        # Python would wait for any other kind before it runs the exit hook that ends this one.
        self._thread = threading.Thread(
            target=self._serve, name="allhands", daemon=True
        )
        self._thread.start()

    def run(self, job: Job) -> None:
        """Runs `job` here and now, after those that are queued. That spares two wake-ups."""
        with self._turn:
            if self._queued:
                self._catch_up()
            job()

    def submit(self, job: Job) -> Future[None]:
        outcome: Future[None] = Future()
        self._queued.append((job, outcome))
        if self._runner == threading.get_ident() or not self._thread.is_alive():
            # An earlier job's callback may wait for this one, and nobody else could run it.
            self.run(lambda: None)
        else:
            self._bell.put(True)
        return outcome

    def close(self) -> None:
        """Returns once the queued jobs are done."""
        self._bell.put(False)
        self._thread.join()

    def _serve(self) -> None:
        while self._bell.get():
            with self._turn:
                self._catch_up()

    def _catch_up(self) -> None:
        outer, self._runner = self._runner, threading.get_ident()
        try:
            while self._queued:
                job, outcome = self._queued.popleft()
                try:
                    job()
                except Exception as error:  # noqa: BLE001 - its waiter raises it
                    outcome.set_exception(error)
                except BaseException:
                    outcome.set_exception(RuntimeError("the call was interrupted"))
                    raise
                else:
                    outcome.set_result(None)
        finally:
            self._runner = outer
