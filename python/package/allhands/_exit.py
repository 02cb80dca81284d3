"""Leaves the groups that a program has not closed by the time it exits.

Python need not destroy objects at exit. This rank would then vanish without a goodbye, and the other
ranks would take it for dead.
"""

import atexit
import os
import sys
from collections.abc import Callable
from multiprocessing.util import Finalize, register_after_fork
from weakref import WeakSet

from . import _native
from ._errors import describe_failure

handles: WeakSet[_native.Handle] = WeakSet()
transfers: WeakSet[_native.Transfer] = WeakSet()
# What has calls of its own to finish before the handles leave.
wrap_ups: list[Callable[[], None]] = []


def _leave_all() -> None:
    # At a prompt, `last_value` is only the last mistake made.
    uncaught = None if hasattr(sys, "ps1") else getattr(sys, "last_value", None)
    if failure := describe_failure(sys.exception() or uncaught):
        for handle in list(handles):
            handle.abort(failure)
    for wrap_up in wrap_ups:
        wrap_up()
    # An unfinished one would keep its rank in the group.
    for transfer in list(transfers):
        transfer.leave()
    for handle in list(handles):
        handle.leave()


def _hook_into_multiprocessing(hook: Callable[[], None]) -> None:
    """Its forked children skip `atexit`, and each starts without finalizers."""
    Finalize(None, hook, exitpriority=0)


atexit.register(_leave_all)
_hook_into_multiprocessing(_leave_all)
register_after_fork(_leave_all, _hook_into_multiprocessing)
os.register_at_fork(after_in_child=_native.note_process)
os.register_at_fork(after_in_child=handles.clear)
os.register_at_fork(after_in_child=transfers.clear)
