"""How a loss or a gradient says how much it counts."""

import math
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from ._errors import InvalidInputError


@dataclass(frozen=True)
class Mean:
    """A loss or a gradient that is a mean over `count` things, such as tokens or weighted samples."""

    __module__ = "allhands"

    value: Any
    count: Any


def with_count(result: Any, samples: int) -> tuple[Any, float]:
    """The mean in what the caller has returned, and the number of things that it is the mean of."""
    # A plain pair is more likely a loss with an accuracy, or a gradient with a loss.
    if isinstance(result, tuple):
        raise InvalidInputError(
            "a loss or a gradient cannot be a tuple; to give it a weight, return "
            "allhands.Mean(value, count)"
        )
    if not isinstance(result, Mean):
        return result, samples
    with suppress(TypeError, ValueError, RuntimeError):
        if 0 <= (count := float(result.count)) < math.inf:
            return result.value, count
    raise InvalidInputError(
        f"the count of a Mean must be a number of at least 0, not {result.count!r:.80}"
    )
