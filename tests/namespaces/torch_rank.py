"""Reduces in torch's world and in a sub-group without the store's host, until something fails."""

import time

import allhands.torch
import torch
import torch.distributed as dist

dist.init_process_group("allhands")
rank, pair = dist.get_rank(), dist.new_group([1, 2])
if isinstance(pair, dist.ProcessGroup):
    dist.all_reduce(total := torch.tensor(rank), group=pair)
    print(f"the pair has {total}", flush=True)
try:
    while True:
        dist.all_reduce(total := torch.tensor(rank + 1))
        print(f"the world has {total}", flush=True)
        time.sleep(0.1)
except allhands.Error as error:
    print(f"failed: {type(error).__name__} {error.ranks}", flush=True)
