"""Calls as events of `torch.profiler`, named as Gloo's are."""

import threading

import torch

from ._tensors import Tensors

is_on = torch.autograd._profiler_enabled


class Span:
    """An event that begins now. It may end on another thread."""

    def __init__(self, name: str, tensors: Tensors) -> None:
        begin = torch._C._autograd._record_function_with_args_enter
        self._thread = threading.get_ident()
        self._end: torch.futures.Future[None] = torch.futures.Future()
        # The callback takes this thread's profiler along.
        torch.ops.profiler._call_end_callbacks_on_jit_fut(
            begin(f"allhands:{name}", *tensors), self._end
        )

    def end(self) -> None:
        if threading.get_ident() != self._thread:
            self._end.set_result(None)
            return
        # The profiler takes an event for async only if it changes threads. Otherwise it would
        # count whatever ran between `isend` and `wait` as a part of the send.
        other = threading.Thread(target=self._end.set_result, args=[None])
        other.start()
        other.join()
