"""Restores the dtype and the row shape of results, which the extension returns as flat arrays."""

import time
from collections.abc import Callable
from itertools import accumulate
from math import prod
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from ._arrays import Array
from ._background import Pending, Result
from ._errors import MismatchError
from ._native import Transfer, view

# A result's bits, and the length of each rank's part if the parts may differ in length.
Flat: TypeAlias = tuple[NDArray[Any], list[int]]


def viewed(array: Array) -> NDArray[Any]:
    return array if isinstance(array, np.ndarray) else view(array)


def sent(given: Array) -> NDArray[Any]:
    """The array to pass to the extension.

    An array of empty rows has no numbers, so a receiver could not count the rows. Such an
    array is therefore replaced by one number for each row.
    """
    array = viewed(given)
    if isinstance(array, np.ndarray) and 0 in array.shape[1:]:
        return np.zeros(len(array), array.dtype)
    return array


def like(given: Array, flat: Flat, sender: int) -> NDArray[Any]:
    array, (bits, _) = viewed(given), flat
    row_shape = array.shape[1:]
    row_bytes = prod(row_shape) * array.itemsize
    if row_bytes == 0:
        return np.empty((bits.nbytes // array.itemsize, *row_shape), array.dtype)
    rows = bits.nbytes // row_bytes
    if rows * row_bytes != bits.nbytes:
        problem = (
            f"does not make whole rows of shape {row_shape} and dtype {array.dtype}"
        )
        raise MismatchError(f"what rank {sender} sent {problem}", [sender])
    return bits.view(array.dtype).reshape(rows, *row_shape)


def layout(given: Array) -> NDArray[np.int64]:
    """What a receiver cannot tell from the flat numbers: their kind, and the shape of a row."""
    array = viewed(given)
    return np.array([ord(array.dtype.kind), array.itemsize, *array.shape[1:]], np.int64)


def parts(given: Array, values: Flat, layouts: Flat) -> list[NDArray[Any]]:
    """Each rank's part, in the `layout` that its sender gave."""
    ours, arrays = viewed(given).dtype, []
    for sender, (bits, numbers) in enumerate(zip(_split(values), _split(layouts))):
        kind, size, *row_shape = numbers.tolist()
        # The ranks have the same type of number, but a boolean counts as uint8, and a
        # complex number as two floats.
        dtype = ours if chr(kind) == ours.kind else np.dtype(f"{chr(kind)}{size}")
        arrays.append(like(np.empty((0, *row_shape), dtype), (bits, []), sender))
    return arrays


def _split(flat: Flat) -> list[NDArray[Any]]:
    bits, lengths = flat
    return np.split(bits, list(accumulate(lengths[:-1])))


class PendingParts(Pending[Result]):
    """A call on parts of any shape, which is followed by a call on their layouts."""

    def __init__(
        self, values: Transfer, layouts: Transfer, finish: Callable[[Any, Any], Result]
    ) -> None:
        self._layouts: Pending[Any] = Pending(layouts, lambda flat: flat)
        super().__init__(values, lambda flat: finish(flat, self._layouts.result()))

    def wait(self, timeout: float | None = None) -> bool:
        start = time.monotonic()
        return super().wait(timeout) and self._layouts.wait(
            None if timeout is None else max(0, timeout - (time.monotonic() - start))
        )
