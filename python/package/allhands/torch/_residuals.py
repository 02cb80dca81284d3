"""Keeps the *residuals* of gradient compression: the rounding errors that this rank has yet to send.

A residual is added to the next step's gradient, to make up for what rounding took from this step's
gradient. That is right only if the optimizer used both gradients as they were, so there are three
exceptions:

- A step with an infinity or a NaN is skipped by the loss scaler, so it leaves no residual.
- A spike is usually clipped, but its rounding error is not. So a residual is dropped if it outweighs both
  the gradient to which it would be added and the smallest of the recent averages.
- DDP discards the sum for a parameter that no rank has used, so that parameter's residual is put back.
"""

import math
from collections import deque
from typing import TypeAlias

import numpy as np

from .._communicator import Communicator
from .._compressor import Compression, Compressor
from ._tensors import Array, BadArgument

# The number and the length of each parameter in a bucket.
Layout: TypeAlias = tuple[tuple[int, int], ...]
# Gradients that stay large for this many steps are no longer a spike.
_RECENT_STEPS = 16


class _Bucket:
    def __init__(self, compression: Compression, layout: Layout) -> None:
        self.compressor, self._layout = Compressor(compression), layout
        self.compressor._residual = np.zeros(sum(it for _, it in layout), np.float32)
        self.residuals = self.by_parameter(self.compressor._residual)
        # The norms of its latest averages. It starts with zeros, since the first steps may be a spike.
        self.norms = deque([0.0] * _RECENT_STEPS, _RECENT_STEPS)

    def by_parameter(self, values: Array) -> dict[int, Array]:
        parts, start = {}, 0
        for number, length in self._layout:
            parts[number] = values[start : start + length]
            start += length
        return parts


class Residuals:
    """Each parameter's residual, by the parameter's number."""

    def __init__(self, compression: Compression, saved: dict[int, Array]) -> None:
        self.compression = compression
        # Until a parameter is first seen in a bucket, its residual is an array of its own.
        self.of_parameter = saved
        self._buckets: dict[Layout, _Bucket] = {}
        # What the parameters that this rank has not used were owed before this step.
        self._owed_before: dict[int, Array] = {}
        self._has_overflowed = False

    def average(
        self, comm: Communicator, gradients: Array, layout: Layout, untouched: set[int]
    ) -> bool:
        """Averages a bucket in place, and returns whether the result is finite.

        The `untouched` parameters have the gradients that the last step left them with.
        """
        bucket, used_norms, owed_norms = self._bucket(layout), [], []
        for number, gradient in bucket.by_parameter(gradients).items():
            if number not in untouched and (norm := _norm(gradient)):
                self._owed_before.pop(number, None)
                used_norms.append(norm)
                owed_norms.append(_norm(bucket.residuals[number]))
            else:
                self._owed_before[number] = bucket.residuals[number].copy()
        # A rank also rounds its share of the others' sum, however small its own gradient is.
        usual = max(math.hypot(*used_norms), min(bucket.norms))
        whole = bucket.compressor._residual
        owed = math.hypot(*owed_norms) if used_norms else _norm(whole)
        # The ranks' errors are independent, so n of this size add `owed / sqrt(n)` to an average.
        if owed > usual * math.sqrt(comm.world_size):
            whole.fill(0)
        comm.all_reduce(gradients, "average", compression=bucket.compressor)
        if 0 < (norm := _norm(gradients)) < math.inf:
            bucket.norms.append(norm)
        return math.isfinite(norm)

    def end_bucket(self, is_finite: bool, is_last: bool) -> None:
        """Follows the average of every bucket, whether or not that was compressed."""
        self._has_overflowed |= not is_finite
        if is_last and self._has_overflowed:
            self._has_overflowed = False
            self._owed_before.clear()
            for residual in self.of_parameter.values():
                residual.fill(0)

    def put_back(self, discarded: set[int]) -> None:
        """Ends a step in which DDP has discarded the sums of these parameters."""
        for number in discarded & self._owed_before.keys():
            self.of_parameter[number][:] = self._owed_before[number]
        self._owed_before.clear()

    def _bucket(self, layout: Layout) -> _Bucket:
        if bucket := self._buckets.get(layout):
            return bucket
        # DDP rearranges its buckets after the first step, so residuals move between them.
        for old in [it for it in self._buckets if set(it) & set(layout)]:
            del self._buckets[old]
        bucket = _Bucket(self.compression, layout)
        for number, residual in bucket.residuals.items():
            saved = self.of_parameter.get(number, residual)
            if saved.shape != residual.shape:
                raise BadArgument("the saved state is that of another model")
            residual[:] = saved
        self.of_parameter |= bucket.residuals
        self._buckets[layout] = bucket
        return bucket


def _norm(values: Array) -> float:
    with np.errstate(all="ignore"):
        square = float(np.dot(values, values))
        if not 1e-30 < square < math.inf and values.any():
            # The squares are out of the range of `float32`.
            square = float(np.einsum("i,i", values, values, dtype=np.float64))
    return math.sqrt(square)
