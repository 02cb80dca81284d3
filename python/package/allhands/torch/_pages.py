"""Asks Linux for huge pages under a large tensor that a call is about to fill.

FSDP allocates a new output for every call. The first write to each 4 KiB page of new memory faults, and
those faults take several times as long as the writing. NumPy gives the same advice for its own arrays.
"""

import ctypes
import mmap

import torch

# The C library gives an allocation of this size a mapping of its own, so the advice ends with the tensor.
_LEAST_BYTES = 32 << 20
_HUGE_PAGES = getattr(mmap, "MADV_HUGEPAGE", None)

_madvise = ctypes.CDLL(None).madvise
_madvise.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int


def advise_huge_pages(tensor: torch.Tensor) -> None:
    """It is only advice, so a refusal does not matter."""
    if tensor.nbytes >= _LEAST_BYTES and _HUGE_PAGES and tensor.is_contiguous():
        start = tensor.data_ptr()
        gap = -start % mmap.PAGESIZE
        _madvise(start + gap, tensor.nbytes - gap - mmap.PAGESIZE, _HUGE_PAGES)
