"""`outliving.py FILE` has rank 2 stay in a sub-group until the process of its first rank has ended."""

import fcntl
import os
import sys

import allhands.torch
import pytest
import torch.distributed as dist

dist.init_process_group("allhands")
rank, pair = dist.get_rank(), dist.new_group([1, 2])
# The kernel releases the lock when the process ends.
lock = os.open(sys.argv[1], os.O_CREAT | os.O_RDWR)
if rank == 1:
    fcntl.flock(lock, fcntl.LOCK_EX)
if rank > 0:
    dist.barrier(pair)
if rank == 2:
    fcntl.flock(lock, fcntl.LOCK_EX)
    with pytest.raises(allhands.RankLeftError, match="rank 1 "):
        dist.barrier(pair)
    print("outlived")
