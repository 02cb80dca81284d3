"""Keeps `torch.compile` out of our methods, which torch calls in the midst of compiled code.

`torch.compiler.disable` would also work, but it takes seconds to import and slows every call.
"""

from types import FunctionType
from typing import TypeVar

from torch._C._dynamo import eval_frame

Class = TypeVar("Class", bound=type)

_SKIP = eval_frame._FrameAction.SKIP


def never_compiled(kind: Class) -> Class:
    """Covers the methods of a class, and whatever they call."""
    for attribute in vars(kind).values():
        if isinstance(function := getattr(attribute, "fget", attribute), FunctionType):
            strategy = eval_frame._FrameExecStrategy(_SKIP, _SKIP)
            eval_frame.set_code_exec_strategy(function.__code__, strategy)
    return kind
