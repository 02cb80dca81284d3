"""`recover.py FINAL_SIZE [FAULT:RANKS...]` trains through one fault after another.

Each strikes in a backward pass. RANKS are those that the processes were started with.
"""

import gc
import os
import signal
import sys
import weakref

import allhands.torch
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DTensor, Partial

final_size, faults = int(sys.argv[1]), [it.split(":") for it in sys.argv[2:]]
dist.init_process_group("allhands")
network = nn.Sequential(nn.Linear(4, 300), nn.Tanh(), nn.Linear(300, 1))
optimizer = torch.optim.SGD(network.parameters(), lr=0.01)
# A program may well hold on to its old wrappers.
struck, wrappers, sums = 0, [], []


def strike(_):
    fault, victims = faults[struck - 1]
    if os.environ["RANK"] in victims.split(","):
        if fault == "crash":
            raise ZeroDivisionError
        os.kill(os.getpid(), signal.SIGKILL if fault == "kill" else signal.SIGSTOP)


def train():
    global struck
    wrappers.append(nn.parallel.DistributedDataParallel(network, bucket_cap_mb=0.001))
    dist.all_reduce(furthest := torch.tensor(struck), dist.ReduceOp.MAX)
    struck, size = int(furthest), dist.get_world_size()
    groups = [dist.new_group(backend=backend) for backend in ("gloo", "allhands")]
    for group in groups:
        dist.all_reduce(total := torch.ones(1), group=group)
        assert total == size
    for old in sums:
        with pytest.raises(RuntimeError):
            old.full_tensor().item()
    mesh = dist.init_device_mesh("cpu", (size,))
    sums.append(DTensor.from_local(torch.ones(1), mesh, [Partial()]))
    assert sums[-1].full_tensor() == size
    steps = 0
    while steps < 5 or size != final_size:
        optimizer.zero_grad()
        loss = wrappers[-1](torch.randn(8, 4)).square().mean()
        # Even while a wrapper awaits its backward pass.
        if allhands.torch.admit():
            return False
        steps += 1
        if steps == 3 and struck < len(faults):
            struck += 1
            hook = network[0].weight.register_hook(strike)
            try:
                loss.backward()
            finally:
                hook.remove()
        else:
            loss.backward()
        optimizer.step()
    return True


while True:
    try:
        if train():
            break
    except allhands.Error as error:
        print(f"caught {type(error).__name__} {error.ranks}")
        allhands.torch.recover()
old_wrappers = [*map(weakref.ref, wrappers[:-1])]
wrappers.clear()
gc.collect()
assert not any(wrapper() for wrapper in old_wrappers)
weights = nn.utils.parameters_to_vector(network.parameters())
print(f"finished {dist.get_world_size()} ranks with {hash(tuple(weights.tolist()))}")
