"""Keeps the Python object of a `Work` alive for as long as C++ holds the `Work`.

A `Work` that is written in Python has a C++ half and a Python half. A reference from C++ does not keep
the Python half alive. Once that half has gone, C++ calls the base class's `wait`, which never returns.
"""

from functools import wraps
from typing import Any

import torch.distributed as dist


class _Holder(dist.ProcessGroup):
    """When C++ calls a group's Python method, it wraps the result in a `Work` that holds both halves."""

    def __init__(self, work: dist.Work) -> None:
        super().__init__(0, 1)  # type: ignore[call-arg]
        self._work = work

    def barrier(self, *_: Any) -> dist.Work:
        return self._work


def held(work: dist.Work) -> dist.Work:
    return dist.ProcessGroup.barrier(_Holder(work), dist.BarrierOptions())


def install(kind: type[dist.Work]) -> None:
    """Under `Join`, DDP's reducer keeps the work that counts the ranks which still have data."""
    theirs = dist.Reducer._set_forward_pass_work_handle

    @wraps(theirs)
    def keep(reducer: dist.Reducer, work: dist.Work, is_static: bool) -> None:
        theirs(reducer, held(work) if isinstance(work, kind) else work, is_static)

    dist.Reducer._set_forward_pass_work_handle = keep  # type: ignore[method-assign, assignment]
