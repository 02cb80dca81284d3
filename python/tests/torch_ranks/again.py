"""Destroys and makes the default group over and over, while rank 0 serves the store."""

import time

import allhands.torch  # noqa: F401
import torch
import torch.distributed as dist

for count in range(20):
    dist.init_process_group("allhands")
    # Its keys have the same names every time.
    gloo = dist.new_group(backend="gloo")
    dist.all_reduce(total := torch.ones(1), group=gloo)
    assert total == 3
    del gloo
    if dist.get_rank() == 0 and count % 4 == 0:
        # It leaves only once another rank has begun the next group, in the store that it serves.
        store = dist.group.WORLD.get_group_store()
        while store.add("allhands/tickets", 0) <= 2 * (count + 1):
            time.sleep(0.01)
        del store
    dist.destroy_process_group()
print("made 20 groups")
