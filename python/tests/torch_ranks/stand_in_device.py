"""An accelerator made of host memory, for machines without a GPU.

Like a GPU's, its copies to and from the host are queued, and happen only when someone waits. Each thread
has a current stream, and starts on another device, which it must not use.
"""

import threading
from contextlib import contextmanager

import torch
from allhands.torch import _staging
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

_setup_privateuseone_for_python_backend()
DEVICE = torch.device("privateuseone:0")
pinned = []
_memory = {}
_empty = torch.empty


class Stream:
    """It is its own event too."""

    def __init__(self, device=None):
        self.queued = []

    def record_event(self):
        return self

    def synchronize(self):
        while self.queued:
            self.queued.pop(0)()

    def __enter__(self):
        _current.streams.append(self)

    def __exit__(self, *_):
        _current.streams.pop()
        assert _current.index == DEVICE.index, (
            "this makes a context on the first device"
        )


class _Current(threading.local):
    def __init__(self):
        self.streams, self.index = [Stream()], None


_current = _Current()


@contextmanager
def _device_index(index):
    before, _current.index = _current.index, index
    try:
        yield
    finally:
        _current.index = before


def values(tensor):
    return (
        _memory[tensor.untyped_storage()._cdata][1]
        if tensor.device == DEVICE
        else tensor
    )


def on_device(tensor):
    made = torch._C._acc.create_empty_tensor(tuple(tensor.shape), tensor.dtype)
    _memory[made.untyped_storage()._cdata] = made, tensor.clone()
    return made


def enqueue(kernel):
    _current.streams[-1].queued.append(kernel)


@torch.library.impl("aten::_copy_from", "privateuseone")
def _copy_from(source, target, non_blocking=False):
    enqueue(lambda: values(target).copy_(values(source)))
    if not non_blocking:
        _current.streams[-1].synchronize()
    return target


def _empty_and_perhaps_pinned(*shape, pin_memory=False, **options):
    made = _empty(*shape, **options)
    if pin_memory:
        pinned.append(made.fill_(-1))
    return made


def install(patcher):
    # The stand-in's tensors have no memory of their own.
    check = _staging.check_memory
    patcher.setattr(_staging, "check_memory", lambda it: check(values(it)))
    patcher.setattr(torch, "empty", _empty_and_perhaps_pinned)
    patcher.setattr(torch, "Stream", Stream)
    patcher.setattr(torch.accelerator, "current_stream", lambda _: _current.streams[-1])
    patcher.setattr(torch.accelerator, "device_index", _device_index)
    patcher.setattr(
        torch.accelerator, "set_device_index", lambda it: setattr(_current, "index", it)
    )
    patcher.setattr(torch.accelerator, "current_device_index", lambda: _current.index)
