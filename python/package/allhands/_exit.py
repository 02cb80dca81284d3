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
# Functions that run before the handles leave, for code that has its own calls to finish.
wrap_ups: list[Callable[[], None]] = []


def _leave_all() -> None:
    # At an interactive prompt, `last_value` is an earlier exception that did not end Python.
    uncaught = None if hasattr(sys, "ps1") else getattr(sys, "last_value", None)
    for handle in list(handles):
        if failure := describe_failure(
            sys.exception() or uncaught, handle.is_federated
        ):
            handle.abort(failure)
    for wrap_up in wrap_ups:
        wrap_up()
    for handle in list(handles):
        handle.leave()


def _hook_into_multiprocessing(hook: Callable[[], None]) -> None:
    """A child that `multiprocessing` forks skips `atexit`, and starts without finalizers."""
    Finalize(None, hook, exitpriority=0)


atexit.register(_leave_all)
_hook_into_multiprocessing(_leave_all)
register_after_fork(_leave_all, _hook_into_multiprocessing)
os.register_at_fork(after_in_child=_native.note_process)
os.register_at_fork(after_in_child=handles.clear)
