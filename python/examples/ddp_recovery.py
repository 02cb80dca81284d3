"""Trains under DistributedDataParallel, and goes on when a rank dies.

    allhands run -n 3 --min-ranks 2 --restarts 1 -- python ddp_recovery.py

Then `kill -9` any rank. The other two go on, and the restarted one joins them. The weights end up the
same, but for rounding, as without the kill and as with `-n 1`.
"""

import os
import sys

import allhands.torch
import torch
import torch.distributed as dist
from torch import nn

STEPS = int(sys.argv[1]) if len(sys.argv) > 1 else 20_000

dist.init_process_group("allhands")
torch.manual_seed(0)
inputs = torch.randn(4096, 8)
targets = inputs.sum(1, keepdim=True).sin()
network = nn.Sequential(nn.Linear(8, 64), nn.Tanh(), nn.Linear(64, 1))
optimizer = torch.optim.SGD(network.parameters(), lr=0.01, momentum=0.9)
sampler = allhands.Sampler(len(inputs), batch_size=96)


def loss(model: nn.Module, rows: list[int]) -> torch.Tensor:
    return nn.functional.mse_loss(model(inputs[rows]), targets[rows])


def announce(training: allhands.torch.Training) -> None:
    place = f"rank {training.rank} of {training.world_size}"
    print(f"process {os.getpid()} is {place} at step {training.step}", flush=True)


training = allhands.torch.Training(network, optimizer, sampler)
training.run(loss, steps=STEPS, on_group=announce)

weights = nn.utils.parameters_to_vector(network.parameters())
print(f"the weights add up to {weights.double().sum().item()!r}")
dist.destroy_process_group()
