"""Trains on handwritten digits with NumPy, goes on when a rank dies, and takes it back.

    allhands run -n 3 --min-ranks 2 --restarts 1 -- python elastic_training.py examples/data/digits.csv

Then `kill -9` any rank. The others take over its part of each batch, and the restarted one gets the model
from them. So the model is the same, but for rounding, whatever happens on the way.
"""

import os
import sys
from typing import Any

import allhands
import numpy as np
from numpy.typing import NDArray

STEPS = int(sys.argv[2]) if len(sys.argv) > 2 else 50_000
LEARNING_RATE, MOMENTUM = 0.2, 0.9

table = np.loadtxt(sys.argv[1], delimiter=",", skiprows=1)
images, digits = table[:, :-1] / 16, table[:, -1].astype(int)


def gradient(model: dict[str, Any], rows: NDArray[np.intp]) -> Any:
    """The mean gradient of a softmax regression on these rows."""
    scores = images[rows] @ model["weights"]
    errors = np.exp(scores - scores.max(1, keepdims=True))
    errors /= errors.sum(1, keepdims=True)
    errors[np.arange(len(rows)), digits[rows]] -= 1
    return images[rows].T @ errors / len(rows)


def update(model: dict[str, Any], gradient: NDArray[np.float64]) -> None:
    model["velocity"] = MOMENTUM * model["velocity"] + gradient
    model["weights"] -= LEARNING_RATE * model["velocity"]


def announce(training: allhands.Training) -> None:
    place = f"rank {training.rank} of {training.world_size}"
    print(f"process {os.getpid()} is {place} at step {training.step}")


model = {"weights": np.zeros((64, 10)), "velocity": np.zeros((64, 10))}
sampler = allhands.Sampler(len(images), batch_size=256)
with allhands.join() as comm:
    training = allhands.Training(comm, model, sampler)
    training.run(gradient, update, steps=STEPS, on_group=announce)

accuracy = ((images @ model["weights"]).argmax(1) == digits).mean()
print(
    f"accuracy {accuracy:.3f}, weights of norm {np.linalg.norm(model['weights']):.6f}"
)
