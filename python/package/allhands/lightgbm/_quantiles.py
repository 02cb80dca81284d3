"""Exact quantiles of values that are spread over ranks, for each leaf of a tree."""

from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._communicator import Communicator

# Each all-reduce finds this many bits of every quantile.
_BITS = 8
_SIGN = np.uint64(1 << 63)


def pooled_quantiles(
    comm: Communicator,
    values: NDArray[np.float64],
    weights: NDArray[np.float64],
    leaves: NDArray[Any],
    count: int,
    fraction: float,
) -> NDArray[np.float64]:
    """For each of `count` leaves, the value below which `fraction` of its weight lies.

    If every weight is 0 or 1, the result is interpolated between two values, as in LightGBM.
    """
    totals = np.bincount(leaves, weights, count)
    has_weights = ((weights != 0) & (weights != 1)).any()
    sums = comm.all_reduce(np.append(totals, has_weights))
    totals, has_weights = sums[:-1], sums[-1]
    if has_weights:
        targets, share = np.stack([totals * fraction] * 2, axis=1), np.zeros(count)
    else:
        below, share = np.divmod((totals - 1) * fraction, 1)
        targets = np.stack([below, np.minimum(below + 1, totals - 1)], axis=1)
    lower, upper = _select(comm, _to_keys(values), weights, leaves, targets).T
    return np.where(totals > 0, lower + (upper - lower) * share, 0)


def _select(
    comm: Communicator, keys: Any, weights: Any, leaves: Any, targets: Any
) -> Any:
    """For each leaf's targets, finds the largest key that has at most that weight below it."""
    # NumPy sorts integers of up to 16 bits in linear time.
    order = np.argsort(leaves.astype(np.min_scalar_type(len(targets))), kind="stable")
    ends = np.bincount(leaves, minlength=len(targets)).cumsum()
    by_leaf = []
    for start, end in pairwise([0, *ends]):
        rows = order[start:end]
        rows = rows[np.argsort(keys[rows])]
        by_leaf.append((keys[rows], np.append(0, weights[rows].cumsum())))
    found = np.zeros(targets.shape, np.uint64)
    digits = np.arange(1, 1 << _BITS, dtype=np.uint64)
    for shift in np.arange(0, 64, _BITS, dtype=np.uint64)[::-1]:
        trials = found[..., None] | digits << shift
        pairs = zip(by_leaf, trials, strict=True)
        below = np.array([sums[ours.searchsorted(it)] for (ours, sums), it in pairs])
        fits = comm.all_reduce(below) <= targets[..., None]
        found |= fits.sum(axis=-1, dtype=np.uint64) << shift
    return _from_keys(found)


def _to_keys(values: NDArray[np.float64]) -> Any:
    """Integers that sort as the values do."""
    bits = values.view(np.uint64)
    return np.where(bits & _SIGN, ~bits, bits | _SIGN)


def _from_keys(keys: Any) -> Any:
    return np.where(keys & _SIGN, keys ^ _SIGN, ~keys).view(np.float64)
