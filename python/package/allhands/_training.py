"""Data-parallel training with NumPy."""

import hashlib
import secrets
from collections import deque
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, Self

import numpy as np

from . import _gradients
from ._communicator import Communicator
from ._compressor import Compressor
from ._drift import Summaries, sampled
from ._errors import InvalidInputError, JoinError, MismatchError, UnsupportedError
from ._gradients import Arrays, Layout, Sums
from ._loop import Folder, Value, log
from ._mean import with_count
from ._replicated import Replicated
from ._sampler import Sampler

Model = dict[str, Any]


class Training(Replicated):
    """Trains a model on all ranks of `comm`, and goes on when ranks are lost or added.

    `model` is a dictionary of arrays and numbers. It must hold all that a step changes, such as the
    optimizer's momentum. Every rank starts from rank 0's values, and its arrays are filled in place.

    With a `sampler`, every rank must be able to read every sample. Without one, each rank trains on
    data of its own.

    `checkpoints` is a folder. The training resumes from the newest checkpoint in it, and saves one
    every `checkpoint_every` steps, which is 500 by default, and at the end.

    `compression` applies to the sum of the `float32` gradients. `rejoin`, such as `allhands.join`,
    is called if the other ranks have gone on without this one. Otherwise that is a `JoinError`.
    """

    __module__ = "allhands"
    _KIND = "allhands.Training"

    comm: Communicator
    """The present group, which changes with each recovery and admission."""
    seed: int
    """For the random choices of `gradient`. With a sampler, it depends only on the micro-batch."""

    def __init__(
        self,
        comm: Communicator,
        model: Model,
        sampler: Sampler | None = None,
        *,
        checkpoints: Folder | None = None,
        checkpoint_every: int | None = None,
        compression: Compressor | None = None,
        rejoin: Callable[[], Communicator] | None = None,
    ) -> None:
        super().__init__(sampler, checkpoints, checkpoint_every)
        _arrays_of(model)
        self.comm, self.model, self.seed = comm, model, 0
        self._compression, self._rejoin = compression, rejoin
        self._layout: Layout | None = None
        # The hashes of this party's last two gradients. After a failure, either step may be made again.
        self._recent_inputs: deque[bytes] = deque(maxlen=2)
        # The same hashes as they were at the last failure. Those gradients must not be sent again.
        self._spent_inputs: set[bytes] = set()

    @property
    def rank(self) -> int:
        return self.comm.rank

    @property
    def world_size(self) -> int:
        return self.comm.world_size

    def run(
        self,
        gradient: Callable[[Model, Any], object],
        update: Callable[[Model, Any], object],
        *,
        steps: int | None = None,
        epochs: int | None = None,
        on_group: Callable[[Self], object] | None = None,
        after_step: Callable[[Self], object] | None = None,
    ) -> None:
        """Trains until `steps` or `epochs` are complete, counted from the start of the training.

        `gradient(model, indices)` gives the mean gradient of one micro-batch, as an array or a
        dictionary of arrays, and must not change the model. Without a sampler, `indices` is `None`.
        It may return `Mean(gradient, count)` to say how many things the mean is of. Otherwise a
        micro-batch counts by its samples, and without a sampler all ranks count alike.

        `update(model, gradient)` gets the mean over the whole batch. It changes the model in place
        or returns a dictionary of new values, and must make no collective.

        `on_group(training)` is called whenever a group starts to train, and `after_step(training)`
        after each update. Both may make collectives on `training.comm`.
        """
        self._gradient, self._update = gradient, update
        self._run(steps, epochs, on_group, after_step)

    def _gather(self, value: Value) -> list[Value]:
        return self.comm.all_gather_value(value)

    def _broadcast(self, value: Value) -> Value:
        return self.comm.broadcast_value(value)

    def _recover(self) -> None:
        self._spent_inputs = set(self._recent_inputs)
        try:
            self.comm = self.comm.recover()
        except JoinError as error:
            if self._is_finished or not self._rejoin:
                raise
            log.warning("allhands: joining again as a newcomer: %s", error)
            self._is_current = False
            self.comm = self.comm._succeed(self._rejoin()._handle)

    def _admit(self) -> bool:
        if has_newcomers := bool(self.comm.newcomers()):
            self.comm = self.comm.admit()
        return has_newcomers

    def _copy_state(self, source: int, has_state: bool) -> None:
        ours, received = _arrays_of(self.model), {}
        layout = [(name, it.shape, it.dtype.name) for name, it in ours.items()]
        for name, shape, dtype in self.comm.broadcast_value(layout, source):
            array = ours[name] if self.rank == source else np.empty(shape, dtype)
            self.comm.broadcast(array.reshape(-1), source)
            if not has_state:
                received[name] = array
        if not has_state:
            self._load(received, f"rank {source}")

    def _prepare(self) -> None:
        self._layout = None

    def _compute(self) -> Callable[[], object]:
        sums = None
        for arrays, weight in self._gradients():
            if self.comm._handle.is_federated:
                self._refuse_repeated_inputs(arrays)
            sums = sums or self._new_sums(_gradients.layout_of(arrays))
            sums.add(arrays, weight)
        sums = sums or self._new_sums(None)
        gradient = sums.mean_over_ranks(self.comm, self._compression)
        return lambda: self._apply(gradient)

    def _apply(self, gradient: object) -> None:
        changes = self._update(self.model, gradient)
        if not isinstance(changes, dict | None):
            raise InvalidInputError(
                "update must change the model in place, or return a dictionary of new values"
            )
        self.model.update(changes or {})
        # What cannot be sent is refused now, and not only when a rank has been lost.
        _arrays_of(self.model)

    def _summaries(self) -> Summaries:
        # A federated group carries floats, but no complex numbers.
        return {
            name: (
                float(np.abs(it).sum(dtype=np.float64)),
                it.flat[sampled(it.size)].astype(complex).view(float).tolist(),
            )
            for name, it in _arrays_of(self.model).items()
        }

    def _gradients(self) -> Iterator[tuple[Arrays, float]]:
        if not self._has_sampler:
            self.seed = secrets.randbits(64)
            yield _weighted(self._gradient(self.model, None), 1, self.world_size)
            return
        total = self._sampler._native.batch_len()
        for indices, _, seed in self._sampler.share(self.rank, self.world_size):
            self.seed = seed
            yield _weighted(self._gradient(self.model, indices), len(indices), total)

    def _new_sums(self, ours: Layout | None) -> Sums:
        if self._layout is None:
            self._layout = _gradients.agreed(self.comm, ours)
        return Sums(self._layout)

    def _refuse_repeated_inputs(self, arrays: Arrays) -> None:
        digest = hashlib.sha256(
            b"".join(it.tobytes() for it in arrays.values())
        ).digest()
        if digest in self._spent_inputs:
            raise UnsupportedError(
                "this party's gradient is the same as before the failure, so a second sum could "
                "show a lost party's gradient; draw a random batch in each call"
            )
        self._recent_inputs.append(digest)

    def _write(self, folder: Path) -> None:
        arrays = _arrays_of(self.model)
        # The names are stored as an array too, since some would collide with the arguments of `savez`.
        np.savez(folder / "model.npz", *arrays.values(), names=np.array(list(arrays)))

    def _read(self, folder: Path) -> None:
        with np.load(folder / "model.npz") as file:
            names = enumerate(file["names"].tolist())
            self._load(
                {name: file[f"arr_{at}"] for at, name in names}, "the checkpoint"
            )

    def _load(self, arrays: Arrays, origin: str) -> None:
        for name, ours in _arrays_of(self.model).items():
            theirs = arrays[name].shape if name in arrays else "none"
            # A number may stand for an array at first, as 0.0 does for a velocity.
            is_number = not isinstance(self.model[name], np.ndarray)
            if theirs != ours.shape and not (is_number and name in arrays):
                raise MismatchError(
                    f"the models differ: {name!r} has the shape {ours.shape} on rank "
                    f"{self.rank}, but {origin} has {theirs}",
                    [self.rank],
                )
        for name, array in arrays.items():
            old = self.model.get(name, array)
            if not isinstance(old, np.ndarray):
                is_plain = not (array.ndim or isinstance(old, np.generic))
                self.model[name] = array.item() if is_plain else array[()]
            elif old is not array and old.dtype == array.dtype and old.flags.writeable:
                old[...] = array
            else:
                self.model[name] = array


def _arrays_of(model: Model) -> Arrays:
    if not isinstance(model, dict):
        raise InvalidInputError(
            f"the model must be a dictionary, not {type(model).__name__}"
        )
    for name, value in model.items():
        is_numeric = isinstance(value, np.ndarray | np.generic | int | float | complex)
        if not (
            isinstance(name, str)
            and is_numeric
            and np.asarray(value).dtype.kind in "biufc"
        ):
            raise InvalidInputError(
                "the model must hold NumPy arrays of numbers, or numbers, by name, "
                f"but {name!r} is {value!r:.80}"
            )
    return {name: np.asarray(it) for name, it in model.items()}


def _weighted(result: object, samples: int, total: int) -> tuple[Arrays, float]:
    gradient, count = with_count(result, samples)
    return _gradients.named(gradient), count / total
