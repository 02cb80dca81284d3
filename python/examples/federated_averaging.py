"""Three sites train one PyTorch model by federated averaging, and each site has different digits.

    allhands hub -n 3 &
    export FEDERATED_SERVER_ADDRESS=127.0.0.1:9091 FEDERATED_WORLD_SIZE=3
    for rank in 0 1 2; do FEDERATED_RANK=$rank python federated_averaging.py examples/data/digits.csv & done

In each round, every site trains on its own images, and the sites average their models in one masked
sum. If you `kill -9` a site, the others go on, and take it back when you start it again. While only two
sites are left, each can work out the other's model from the average.
"""

import os
import sys

import allhands
import numpy as np
import torch
from torch.nn.utils import parameters_to_vector, vector_to_parameters

ROUNDS = int(sys.argv[2]) if len(sys.argv) > 2 else 2000
# `comm.rank` changes when a site drops out, but this variable does not.
SITE = int(os.environ["FEDERATED_RANK"])
OUR_DIGITS = [[0, 1], [2, 3, 4], [5, 6, 7, 8, 9]][SITE]

table = torch.from_numpy(np.loadtxt(sys.argv[1], np.float32, delimiter=",", skiprows=1))
images, digits = table[:, :-1] / 16, table[:, -1].long()
# Every fifth image belongs to a public test set. The others stand for the sites' own records.
is_test = torch.arange(len(table)) % 5 == 0
our_rows = torch.where(~is_test & torch.isin(digits, torch.tensor(OUR_DIGITS)))[0]

torch.manual_seed(SITE)
model = torch.nn.Sequential(
    torch.nn.Linear(64, 32), torch.nn.ReLU(), torch.nn.Linear(32, 10)
)
optimizer = torch.optim.SGD(model.parameters(), lr=0.2)


def train_locally(weights: torch.Tensor) -> torch.Tensor:
    """Takes a few steps from these weights, on batches that are drawn anew in each call."""
    vector_to_parameters(weights.clone(), model.parameters())
    for batch in our_rows[torch.randint(len(our_rows), (4, 32))]:
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(
            model(images[batch]), digits[batch]
        ).backward()
        optimizer.step()
    return parameters_to_vector(model.parameters()).detach()


def average(comm: allhands.Communicator, weights: torch.Tensor) -> torch.Tensor:
    """Each site counts by its number of rows, which is part of the same sum."""
    sums = comm.all_reduce(len(our_rows) * torch.cat([weights, torch.ones(1)]))
    return sums[:-1] / sums[-1]


def next_group(comm: allhands.Communicator) -> allhands.Communicator:
    try:
        return comm.recover()
    except allhands.JoinError:
        # The other sites have gone on without this one, so it comes back as a newcomer.
        return allhands.join()


weights, finished = parameters_to_vector(model.parameters()).detach(), 0
comm = allhands.join()
while True:
    try:
        # A newcomer has no model, and survivors may be a round apart, so all take the furthest.
        rounds = comm.all_gather_value(finished)
        weights = comm.broadcast(weights.clone(), root=rounds.index(max(rounds)))
        finished = max(rounds)
        print(f"site {SITE} is one of {comm.world_size} sites at round {finished}")
        # After a failure, the survivors train a fresh round. If they sent the same inputs again,
        # the difference between the two sums would be the missing site's model.
        while finished < ROUNDS and not comm.newcomers():
            weights = average(comm, train_locally(weights))
            finished += 1
        if finished == ROUNDS:
            comm.close()
            break
        comm = comm.admit()
    except allhands.Error as error:
        if not error.recoverable:
            raise
        comm = next_group(comm)

vector_to_parameters(weights, model.parameters())
accuracy = (model(images[is_test]).argmax(1) == digits[is_test]).float().mean()
print(f"accuracy {accuracy:.3f}, weights of norm {weights.norm():.6f}")
