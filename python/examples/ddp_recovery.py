"""Trains under DistributedDataParallel, and goes on when a rank dies.

    allhands run -n 3 --min-ranks 2 --restarts 1 -- python ddp_recovery.py

Then `kill -9` any rank. The other two go on, and the restarted one joins them.
"""

import os
import sys

import allhands.torch
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

STEPS = int(sys.argv[1]) if len(sys.argv) > 1 else 20_000

dist.init_process_group("allhands")
network = nn.Sequential(nn.Linear(8, 64), nn.Tanh(), nn.Linear(64, 1))
optimizer = torch.optim.SGD(network.parameters(), lr=0.01, momentum=0.9)
step = 0


def train() -> bool:
    """Returns whether the training is done, or else newcomers have been admitted."""
    global step
    # Everyone takes rank 0's state: a newcomer has none, and a survivor may be a step off.
    model = DistributedDataParallel(network)
    state = [(step, optimizer.state_dict())]
    dist.broadcast_object_list(state, src=0)
    step, optimizer_state = state[0]
    optimizer.load_state_dict(optimizer_state)
    rank, size = dist.get_rank(), dist.get_world_size()
    print(f"process {os.getpid()} is rank {rank} of {size} at step {step}", flush=True)

    while step < STEPS:
        if allhands.torch.admit():
            return False
        inputs = torch.randn(32, 8)
        loss = nn.functional.mse_loss(model(inputs), inputs.sum(1, keepdim=True).sin())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        step += 1
    dist.barrier()
    return True


while True:
    try:
        if train():
            break
    except allhands.Error as error:
        if not error.recoverable:
            raise
        print(f"recovering from: {error}", flush=True)
        allhands.torch.recover()

weights = nn.utils.parameters_to_vector(network.parameters())
print(f"the weights add up to {weights.double().sum().item()!r}")
dist.destroy_process_group()
