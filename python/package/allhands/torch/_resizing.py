"""Keeps tensors in host memory from being resized while a call in the background is using them.

Resizing would free the memory that the call is using. PyTorch can mark a storage as not resizable, but
cannot undo that. Two storages can swap their memory, however. So during the call a storage of ours owns
the memory, and the tensor's storage gets a pointer to the same address that it neither owns nor can
resize.
"""

import threading
from dataclasses import dataclass
from typing import Any, TypeAlias

import torch

from ._tensors import Tensors

# It is an `UntypedStorage`, whose stubs lack the method that swaps memory.
Storage: TypeAlias = Any


@dataclass
class _Loan:
    storage: Storage
    owner: Storage
    calls: int = 0


# By the address of the storage object. Several calls may be using parts of one storage.
_loans: dict[int, _Loan] = {}
# The garbage collector may end a guard on a thread that is making another.
_lock = threading.RLock()


class ResizeGuard:
    """Until it is ended or dropped, PyTorch raises an error instead of resizing these tensors' memory."""

    def __init__(self, tensors: Tensors) -> None:
        self._held: list[_Loan] = []
        for tensor in tensors:
            if tensor.is_cpu and tensor.layout == torch.strided:
                self._add(tensor.untyped_storage())

    def _add(self, storage: Storage) -> None:
        with _lock:
            if not (loan := _loans.get(key := storage._cdata)):
                if not (storage.resizable() and storage.nbytes()):
                    return
                owner = torch._C._construct_storage_from_data_pointer(
                    storage.data_ptr(), storage.device, storage.nbytes()
                )
                storage._swap_data_ptr_(owner)
                loan = _loans[key] = _Loan(storage, owner)
            loan.calls += 1
            self._held.append(loan)

    def __del__(self) -> None:
        if self._held:
            self.end()

    def end(self) -> None:
        with _lock:
            while self._held:
                loan = self._held.pop()
                loan.calls -= 1
                if loan.calls == 0 and _loans.get(key := loan.storage._cdata) is loan:
                    del _loans[key]
                    # `share_memory_` may have moved the tensor meanwhile.
                    if loan.storage.data_ptr() == loan.owner.data_ptr():
                        loan.storage._swap_data_ptr_(loan.owner)
