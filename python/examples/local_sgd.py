"""Trains on handwritten digits at sites that seldom talk, and goes on when one dies.

    allhands run -n 3 --min-ranks 2 --restarts 1 -- python local_sgd.py examples/data/digits.csv

Each site takes many steps alone. Then all average how far they have moved, in 4 bits a weight, and
take one outer step, as in DiLoCo (Douillard et al., 2023). `kill -9` any site: the others go on,
and the restarted one joins them.
"""

import os
import sys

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
momentum, finished = np.zeros_like(weights), np.zeros(1, np.int64)
compressor = allhands.Compressor("int4")


def load_weights() -> None:
    vector_to_parameters(torch.tensor(weights), network.parameters())


def train(comm: allhands.Communicator) -> bool:
    """Returns whether the training is done, or else newcomers are waiting."""
    # Everyone takes rank 0's state: a newcomer has none, and a survivor may be a round off.
    for state in weights, momentum, finished:
        state[:] = comm.broadcast(state.copy())
    print(
        f"process {os.getpid()} is site {comm.rank} of {comm.world_size} in round {finished[0]}",
        flush=True,
    )
    rows = torch.where(~is_held_out)[0][comm.rank :: comm.world_size]

    while finished[0] < ROUNDS:
        if comm.newcomers():
            return False
        load_weights()
        for batch in rows[torch.randint(len(rows), (LOCAL_STEPS, 32))]:
            optimizer.zero_grad()
            nn.functional.cross_entropy(
                network(images[batch]), digits[batch]
            ).backward()
            optimizer.step()
        moved = parameters_to_vector(network.parameters()).detach().numpy() - weights
        comm.all_reduce(moved, "average", compression=compressor)
        momentum[:] = OUTER_MOMENTUM * momentum + moved
        weights[:] += OUTER_RATE * (moved + OUTER_MOMENTUM * momentum)
        finished[0] += 1
    comm.barrier()
    return True


with allhands.join() as comm:
    while True:
        try:
            if train(comm):
                break
            comm = comm.admit()
        except allhands.Error as error:
            if not error.recoverable:
                raise
            print(f"recovering from: {error}", flush=True)
            comm = comm.recover()

load_weights()
is_right = network(images[is_held_out]).argmax(1) == digits[is_held_out]
print(
    f"accuracy {is_right.float().mean():.3f}, weights adding up to {float(weights.sum())!r}"
)
