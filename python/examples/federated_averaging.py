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
from typing import Any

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
network = torch.nn.Sequential(
    torch.nn.Linear(64, 32), torch.nn.ReLU(), torch.nn.Linear(32, 10)
)
optimizer = torch.optim.SGD(network.parameters(), lr=0.2)


def train_locally(model: dict[str, Any], _: None) -> allhands.Mean:
    """Returns this site's new weights, and its number of rows, by which they count in the average.

    Each call draws new batches. If a round that has failed were repeated with the same inputs, the
    difference between the two sums would be the missing site's model.
    """
    vector_to_parameters(torch.tensor(model["weights"]), network.parameters())
    for batch in our_rows[torch.randint(len(our_rows), (4, 32))]:
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(
            network(images[batch]), digits[batch]
        ).backward()
        optimizer.step()
    weights = parameters_to_vector(network.parameters()).detach().numpy()
    return allhands.Mean(weights, count=len(our_rows))


def take_average(model: dict[str, Any], average: Any) -> None:
    model["weights"] = average


def announce(training: allhands.Training) -> None:
    print(f"site {SITE} is one of {training.world_size} sites at round {training.step}")


model = {"weights": parameters_to_vector(network.parameters()).detach().numpy()}
with allhands.join() as comm:
    training = allhands.Training(comm, model, rejoin=allhands.join)
    training.run(train_locally, take_average, steps=ROUNDS, on_group=announce)

weights = torch.tensor(model["weights"])
vector_to_parameters(weights, network.parameters())
accuracy = (network(images[is_test]).argmax(1) == digits[is_test]).float().mean()
print(f"accuracy {accuracy:.3f}, weights of norm {weights.norm():.6f}")
