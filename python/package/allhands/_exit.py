"""Says goodbye for a program that ends without closing its groups.

Python need not destroy objects at exit, and the other ranks would take this one for dead.
"""

import atexit
import os
import sys
from weakref import WeakSet

from . import _native
from ._errors import describe

handles: WeakSet[_native.Handle] = WeakSet()
transfers: WeakSet[_native.Transfer] = WeakSet()


def abort_after_a_crash() -> None:
    """Passes on the exception that is ending the program, if one is."""
    exception = getattr(sys, "last_value", None)
    # At a prompt, that is only the last mistake made.
    if exception is not None and not hasattr(sys, "ps1"):
        for handle in list(handles):
            handle.abort(describe(exception))


def let_go_of_transfers() -> None:
    """An unfinished one would keep its rank in the group."""
    for transfer in list(transfers):
        transfer.leave()


@atexit.register
def _leave_all() -> None:
    abort_after_a_crash()
    let_go_of_transfers()
    for handle in list(handles):
        handle.leave()


os.register_at_fork(after_in_child=_native.note_process)
os.register_at_fork(after_in_child=handles.clear)
os.register_at_fork(after_in_child=transfers.clear)
