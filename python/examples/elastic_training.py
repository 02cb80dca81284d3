"""Trains on handwritten digits with NumPy, goes on when a rank dies, and takes it back.

    allhands run -n 3 --min-ranks 2 --restarts 1 -- python elastic_training.py examples/data/digits.csv

Then `kill -9` any rank. The others share its rows out among themselves, and the restarted one gets
the model from them. Every step uses every row once, so the model is the same, but for rounding,
whatever happens on the way.
"""

import os
import sys
from dataclasses import dataclass

import allhands
import numpy as np
from numpy.typing import NDArray

STEPS = int(sys.argv[2]) if len(sys.argv) > 2 else 20_000
LEARNING_RATE = 0.5

table = np.loadtxt(sys.argv[1], delimiter=",", skiprows=1)
images, digits = table[:, :-1] / 16, table[:, -1].astype(int)


@dataclass
class Model:
    """All that a rank needs to carry on where another is."""

    weights: NDArray[np.float64]
    step: int = 0


def gradient(weights: NDArray[np.float64], rows: slice) -> NDArray[np.float64]:
    """These rows' part of the gradient of a softmax regression."""
    scores = images[rows] @ weights
    errors = np.exp(scores - scores.max(1, keepdims=True))
    errors /= errors.sum(1, keepdims=True)
    errors[np.arange(len(errors)), digits[rows]] -= 1
    return np.asarray(images[rows].T @ errors / len(images))


def train(comm: allhands.Communicator, model: Model) -> bool:
    """Returns whether the training is done, or else newcomers are waiting."""
    # A newcomer has no model, and survivors may be a step apart, so all take the furthest.
    steps = comm.all_gather_value(model.step)
    model.step, model.weights = comm.broadcast_value(
        (model.step, model.weights), root=steps.index(max(steps))
    )
    # The rank and the size change with the group, so the share is worked out anew.
    rows = slice(comm.rank, None, comm.world_size)
    print(
        f"process {os.getpid()} is rank {comm.rank} of {comm.world_size} "
        f"at step {model.step}, with {len(images[rows])} rows"
    )

    while model.step < STEPS:
        if comm.newcomers():
            return False
        # A failed call spoils its array, so the model changes only afterwards.
        total = comm.all_reduce(gradient(model.weights, rows))
        model.weights -= LEARNING_RATE * total
        model.step += 1
    comm.barrier()
    return True


model = Model(np.zeros((64, 10)))
with allhands.join() as comm:
    while True:
        try:
            if train(comm, model):
                break
            comm = comm.admit()
        except allhands.Error as error:
            if not error.recoverable:
                raise  # A bug, such as a mismatch, would only happen again.
            comm = comm.recover()

accuracy = ((images @ model.weights).argmax(1) == digits).mean()
print(f"accuracy {accuracy:.3f}, weights of norm {np.linalg.norm(model.weights):.6f}")
