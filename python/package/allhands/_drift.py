"""Notices ranks whose models have drifted apart, from a summary of each array."""

from typing import Any, TypeAlias

import numpy as np

from ._errors import MismatchError

# By name, the sum of an array's absolute values and a sample of its values. The sum shows a large change
# anywhere in the array. The sample shows small changes all over it, which would cancel in the sum.
Summaries: TypeAlias = dict[str, tuple[float, list[Any]]]
# Ranks on unlike processors may round an update differently, so their models are not compared bit by bit.
_ROUNDING = 1e-3
_SAMPLED = 64


def sampled(length: int) -> slice:
    """An odd stride keeps the sample from lying in one column of a typical matrix."""
    return slice(None, None, -(-length // _SAMPLED) | 1)


def first_unlike(ours: Summaries, theirs: Summaries) -> str | None:
    """The name of an array that differs, if there is one."""
    for name in sorted(ours | theirs):
        if not (
            name in ours
            and name in theirs
            and all(map(_are_close, ours[name], theirs[name]))
        ):
            return name
    return None


def check(unlike: list[str | None], step: int) -> None:
    """Raises an error if `unlike`, which has a result of `first_unlike` for each rank, names an array.

    The error blames the ranks that differ from rank 0. If they are a majority, it blames the other ranks.
    """
    if odd := [rank for rank, name in enumerate(unlike) if name is not None]:
        text = (
            f"the ranks' models have drifted apart by step {step}: {unlike[odd[0]]!r} differs "
            f"between rank 0 and rank {odd[0]}"
        )
        even = [rank for rank, name in enumerate(unlike) if name is None]
        raise MismatchError(text, even if len(even) < len(odd) else odd)


def _are_close(first: Any, second: Any) -> bool:
    """Values that are not finite must be in the same places, and are otherwise left out."""
    ours, theirs = np.array(first, complex), np.array(second, complex)
    if not np.array_equal(is_finite := np.isfinite(ours), np.isfinite(theirs)):
        return False
    ours, theirs = ours[is_finite], theirs[is_finite]
    return bool(abs(ours - theirs).sum() <= _ROUNDING * abs(ours).sum())
