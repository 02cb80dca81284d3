"""Which samples each rank trains on in each step."""

import json
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from . import _native
from ._errors import InvalidInputError

# NumPy's indices are signed.
_LARGEST = 2**63 - 1


def whole(name: str, number: object, least: int = 0, most: int = _LARGEST) -> int:
    if not (isinstance(number, Integral) and least <= int(number) <= most):
        raise InvalidInputError(
            f"{name} must be a whole number from {least} to {most}, not {number!r:.80}"
        )
    return int(number)


class MicroBatch(NamedTuple):
    """The samples that a rank computes a gradient for at one time."""

    indices: NDArray[np.intp]
    weight: float
    """The fraction of the batch that these samples are."""
    seed: int
    """For random choices such as dropout. It is the same whichever rank has the micro-batch."""


class Sampler:
    """Divides the indices `range(samples)` into batches, and each batch among the ranks.

    `batch_size` counts the samples of one step on all ranks together. The batch of a step does
    not depend on the group, so each epoch uses each sample once, however the group changes.

    A batch is cut into micro-batches, which are dealt out to the ranks in turn. By default there
    is one for each rank of the largest group so far. With `micro_batch_size`, there are as few
    as that size allows, whatever the group.

    `drop_last` leaves out the last batch of each epoch if it is smaller than the others. A
    sampler can be pickled, and gives the same indices as Rust's.
    """

    __module__ = "allhands"

    def __init__(
        self,
        samples: int,
        batch_size: int,
        *,
        micro_batch_size: int | None = None,
        shuffle: bool = True,
        seed: int = 0,
        drop_last: bool = False,
    ) -> None:
        if micro_batch_size is not None:
            micro_batch_size = whole("micro_batch_size", micro_batch_size, 1)
        self._native = _native.Sampler(
            whole("samples", samples, 1),
            whole("batch_size", batch_size, 1),
            micro_batch_size,
            whole("seed", seed, 0, 2**64 - 1),
            bool(shuffle),
            bool(drop_last),
        )

    @property
    def step(self) -> int:
        """The steps that are complete, which is also the number of the present step."""
        return self._native.step()

    @property
    def epoch(self) -> int:
        """The epochs that are complete."""
        return self.step // self.steps_per_epoch

    @property
    def steps_per_epoch(self) -> int:
        """The batches in one epoch."""
        return self._native.steps_per_epoch()

    def share(self, rank: int, world_size: int) -> list[MicroBatch]:
        """The micro-batches of the present step that `rank` computes.

        There are none for some ranks if there are fewer micro-batches than ranks.
        """
        world_size = whole("world_size", world_size, 1)
        rank = whole("rank", rank, 0, world_size - 1)
        self._native.widen(world_size)
        return [MicroBatch(*it) for it in self._native.share(rank, world_size)]

    def advance(self) -> None:
        """Goes on to the next step."""
        self._native.advance()

    def state_dict(self) -> dict[str, Any]:
        """The settings and the position, as plain numbers with a format version."""
        return dict(json.loads(self._native.to_json()))

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Takes a saved position. Of the settings, only `micro_batch_size` may have changed."""
        self._native.resume(_native.Sampler.from_json(json.dumps(state)))

    __getstate__ = state_dict

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._native = _native.Sampler.from_json(json.dumps(state))

    def __repr__(self) -> str:
        return f"<allhands.Sampler of {self._native.settings()}, at step {self.step}>"
