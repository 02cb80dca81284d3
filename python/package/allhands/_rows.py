"""Gives the crate's flat results the dtype and the row shape of the caller's array."""

from itertools import accumulate
from math import prod
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from ._arrays import Array
from ._errors import MismatchError
from ._native import view

# A result's bits, and the length of each rank's part where those may differ.
Flat: TypeAlias = tuple[NDArray[Any], list[int]]


def viewed(array: Array) -> NDArray[Any]:
    return array if isinstance(array, np.ndarray) else view(array)


def sent(given: Array) -> NDArray[Any]:
    """The array, or a number for each of its rows if they are empty, so that they are counted."""
    array = viewed(given)
    if isinstance(array, np.ndarray) and 0 in array.shape[1:]:
        return np.zeros(len(array), np.uint8)
    return array


def like(given: Array, flat: Flat, sender: int) -> NDArray[Any]:
    array, (bits, _) = viewed(given), flat
    row_shape = array.shape[1:]
    row_bytes = prod(row_shape) * array.itemsize
    if row_bytes == 0:
        return np.empty((len(bits), *row_shape), array.dtype)
    rows = bits.nbytes // row_bytes
    if rows * row_bytes != bits.nbytes:
        problem = (
            f"does not make whole rows of shape {row_shape} and dtype {array.dtype}"
        )
        raise MismatchError(f"what rank {sender} sent {problem}", [sender])
    return bits.view(array.dtype).reshape(rows, *row_shape)


def parts_like(array: Array, flat: Flat) -> list[NDArray[Any]]:
    bits, lengths = flat
    parts = np.split(bits, list(accumulate(lengths[:-1])))
    return [like(array, (part, []), sender) for sender, part in enumerate(parts)]
