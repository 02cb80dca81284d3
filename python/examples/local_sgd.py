"""Trains on handwritten digits at sites that seldom talk, and goes on when one dies.

    allhands run -n 3 --min-ranks 2 --restarts 1 -- python local_sgd.py examples/data/digits.csv

Each site takes many steps alone. Then all average how far they have moved, in 4 bits a weight, and
take one outer step, as in DiLoCo (Douillard et al., 2023). `kill -9` any site: the others go on,
and the restarted one joins them.
"""

import os
import sys
from typing import Any

import allhands
import numpy as np
import torch
from torch import nn
from torch.nn.utils import parameters_to_vector, vector_to_parameters

ROUNDS = int(sys.argv[2]) if len(sys.argv) > 2 else 100
LOCAL_STEPS = 30
OUTER_RATE, OUTER_MOMENTUM = 0.7, 0.6

table = torch.from_numpy(np.loadtxt(sys.argv[1], np.float32, delimiter=",", skiprows=1))
images, digits = table[:, :-1] / 16, table[:, -1].long()
is_held_out = torch.arange(len(table)) % 4 == 0

network = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 10))
optimizer = torch.optim.AdamW(network.parameters(), lr=0.002)
weights = parameters_to_vector(network.parameters()).detach().numpy()


def train_locally(model: dict[str, Any], _: None) -> Any:
    """Returns how far the weights have moved. Each site draws batches of its own."""
    vector_to_parameters(torch.tensor(model["weights"]), network.parameters())
    rows = torch.where(~is_held_out)[0][training.rank :: training.world_size]
    for batch in rows[torch.randint(len(rows), (LOCAL_STEPS, 32))]:
        optimizer.zero_grad()
        nn.functional.cross_entropy(network(images[batch]), digits[batch]).backward()
        optimizer.step()
    return (
        parameters_to_vector(network.parameters()).detach().numpy() - model["weights"]
    )


def take_outer_step(model: dict[str, Any], moved: Any) -> None:
    model["momentum"] = OUTER_MOMENTUM * model["momentum"] + moved
    model["weights"] += OUTER_RATE * (moved + OUTER_MOMENTUM * model["momentum"])


def announce(training: allhands.Training) -> None:
    place = f"site {training.rank} of {training.world_size}"
    print(f"process {os.getpid()} is {place} in round {training.step}", flush=True)


model = {"weights": weights, "momentum": np.zeros_like(weights)}
with allhands.join() as comm:
    training = allhands.Training(comm, model, compression=allhands.Compressor("int4"))
    training.run(train_locally, take_outer_step, steps=ROUNDS, on_group=announce)

vector_to_parameters(torch.tensor(weights), network.parameters())
is_right = network(images[is_held_out]).argmax(1) == digits[is_held_out]
print(
    f"accuracy {is_right.float().mean():.3f}, weights adding up to {float(weights.sum())!r}"
)
