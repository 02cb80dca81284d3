"""Keeps a coordinator running for the other ranks, once the rank that started it has left."""

import os
import threading
from contextlib import suppress

from .. import _native

_lingering: set[_native.Coordinator] = set()
os.register_at_fork(after_in_child=_lingering.clear)


def linger(coordinator: _native.Coordinator) -> None:
    _lingering.add(coordinator)
    # No thread can start once Python is exiting. `outlast_all` then does its work.
    with suppress(RuntimeError):
        threading.Thread(
            target=_outlast, args=[coordinator], name="allhands", daemon=False
        ).start()


def outlast_all() -> None:
    for coordinator in list(_lingering):
        _outlast(coordinator)


def _outlast(coordinator: _native.Coordinator) -> None:
    coordinator.outlast_group()
    coordinator.stop()
    _lingering.discard(coordinator)
