"""The weighted mean of named gradients, over micro-batches and ranks."""

import math
from collections.abc import Mapping
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from ._communicator import Communicator
from ._compressor import Compressor
from ._errors import InvalidInputError, MismatchError

Arrays: TypeAlias = dict[str, NDArray[Any]]
# Each gradient's name, shape and the dtype that it is summed in, in the order of the names.
Layout: TypeAlias = list[tuple[str, tuple[int, ...], str]]
# The name of a gradient that is a single array, and not a dictionary.
_ONLY = ""


def named(gradient: object) -> Arrays:
    given = gradient if isinstance(gradient, Mapping) else {_ONLY: gradient}
    arrays = {name: np.asarray(it) for name, it in given.items()}
    for name, array in arrays.items():
        if not (isinstance(name, str) and array.dtype.kind in "biufc"):
            raise InvalidInputError(
                "a gradient must be an array of numbers, or a dictionary of such arrays "
                f"by name, but {name or 'it'} is {given[name]!r:.80}"
            )
    return arrays


def layout_of(arrays: Arrays) -> Layout:
    return [
        (name, it.shape, np.promote_types(it.dtype, np.float32).name)
        for name, it in sorted(arrays.items())
    ]


def agreed(comm: Communicator, ours: Layout | None) -> Layout:
    """Checks that the ranks have the same layout, and returns it.

    A rank without a micro-batch passes `None`. Rank 0 always has a micro-batch.
    """
    first, *others = comm.all_gather_value(ours)
    assert first is not None
    odd = {rank: it for rank, it in enumerate(others, 1) if it not in (None, first)}
    if odd:
        rank = min(odd)
        text = _difference(first, "rank 0", odd[rank] or [], f"rank {rank}")
        raise MismatchError(f"the ranks' gradients differ: {text}", odd)
    return first


def _difference(first: Layout, owner: str, second: Layout, other_owner: str) -> str:
    name = min(set(first) ^ set(second))[0]

    def describe(layout: Layout) -> str:
        found = (
            f"{dtype} of shape {shape}" for it, shape, dtype in layout if it == name
        )
        return next(found, "nothing")

    return (
        f"for {repr(name) if name else 'the gradient'}, {owner} has {describe(first)}, "
        f"and {other_owner} has {describe(second)}"
    )


class Sums:
    """Adds up one step's gradients in one flat array for each dtype, so that a few sums carry them all."""

    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        # The first `float64` is the total of the weights.
        sizes, starts = {"float64": 1}, {}
        for name, shape, dtype in layout:
            starts[name] = sizes.get(dtype, 0)
            sizes[dtype] = starts[name] + math.prod(shape)
        self._sums = {dtype: np.zeros(size, dtype) for dtype, size in sizes.items()}
        self._parts = {
            name: self._sums[dtype][starts[name] :][: math.prod(shape)].reshape(shape)
            for name, shape, dtype in layout
        }

    def add(self, arrays: Arrays, weight: float) -> None:
        if (layout := layout_of(arrays)) != self._layout:
            text = _difference(self._layout, "the first", layout, "this one")
            raise InvalidInputError(
                f"the gradients of two micro-batches differ: {text}"
            )
        # The mean of nothing is often NaN, which a weight of 0 would not remove.
        if weight:
            is_first = not self._sums["float64"][0]
            self._sums["float64"][0] += weight
            for name, part in self._parts.items():
                if is_first:
                    np.multiply(arrays[name], weight, out=part, dtype=part.dtype)
                else:
                    part += np.multiply(arrays[name], weight, dtype=part.dtype)

    def mean_over_ranks(
        self, comm: Communicator, compression: Compressor | None
    ) -> Any:
        """The mean, as an array or as a dictionary. It is zero if no gradient had any weight."""
        for dtype, flat in self._sums.items():
            comm.all_reduce(
                flat, compression=compression if dtype == "float32" else None
            )
        if (total := float(self._sums["float64"][0])) not in (0, 1):
            for flat in self._sums.values():
                flat /= total
        # An array of no dimensions becomes a number.
        means = {name: it[()] for name, it in self._parts.items()}
        return means[_ONLY] if means.keys() == {_ONLY} else means
