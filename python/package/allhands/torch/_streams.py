"""The stream on which we copy to and from a device."""

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

import torch

# CUDA's CU_STREAM_NON_BLOCKING: the stream does not wait for the default stream.
_NON_BLOCKING = 1


@contextmanager
def copying(device: torch.device, after: torch.Event) -> Iterator[None]:
    """Waits for an event, runs the block on our stream, and waits for what the block has queued."""
    # Leaving a stream's block goes back to the device on which it was entered, and makes a CUDA context
    # there. That is GPU 0 on a thread that has chosen none. Leaving `device_index` makes no context.
    with torch.accelerator.device_index(device.index):
        # All groups share the stream, so it must never be the one that waits.
        after.synchronize()
        with (stream := _stream(device)):
            try:
                yield
            finally:
                stream.synchronize()


@cache
def _stream(device: torch.device) -> torch.Stream:
    """`torch.Stream` hands out the 32 streams of a pool in turn, so the user may get the same one.

    Our copies would then wait behind the user's later kernels. Only for NVIDIA's GPUs can we make another.
    """
    if device.type != "cuda" or torch.version.hip:
        return torch.Stream(device)
    # This makes the device's context current on this thread, as the driver needs.
    torch.cuda.default_stream(device).query()
    driver = ctypes.CDLL("libcuda.so.1")
    handle = ctypes.c_void_p()
    status = driver.cuStreamCreate(ctypes.byref(handle), _NON_BLOCKING)
    if status or not handle.value:
        raise RuntimeError(f"CUDA could not make a stream on {device}: error {status}")
    return torch.cuda.ExternalStream(handle.value, device)
