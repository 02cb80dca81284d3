"""`stuck.py numpy|torch` starts jobs with default settings. Four get stuck, and the fifth has a slow rank.

It prints each job's name and its last process. A comment marks each line that a status should name.
"""

import os
import socket
import sys
import time

import allhands
import numpy as np


class WithNumPy:
    def __init__(self, rank, size, port):
        os.environ.update(
            PMI_RANK=str(rank),
            PMI_SIZE=str(size),
            ALLHANDS_COORDINATOR=f"127.0.0.1:{port}",
        )
        self.comm, self.values = allhands.join(), np.ones(1)
        self.groups = [self.comm.duplicate(), self.comm.duplicate()]
        self.send, self.receive = self.comm.send, self.comm.receive
        self.barrier = self.comm.barrier
        self.sums = [group.all_reduce for group in self.groups]


class WithTorch:
    def __init__(self, rank, size, port):
        dist.init_process_group(
            "allhands", f"tcp://127.0.0.1:{port}", rank=rank, world_size=size
        )
        self.values, groups = torch.ones(1), [dist.new_group(), dist.new_group()]
        self.send, self.receive, self.barrier = dist.send, dist.recv, dist.barrier
        self.sums = [partial(dist.all_reduce, group=group) for group in groups]


def sleeping(it, rank):
    it.barrier()
    it.sums[1](it.values)  # last call
    if rank == 1:
        time.sleep(3600)
    it.barrier()  # waits for the sleeper


def ring(it, rank):
    it.receive(it.values, 1 - rank, tag=7)  # ring


def wrong_tag(it, rank):
    if rank == 0:
        it.receive(it.values, 1, tag=2)  # wrong tag
    it.send(it.values, 0, tag=1)
    it.barrier()  # after the send


def crossed(it, rank):
    if rank == 0:
        it.sums[0](it.values)  # first group
    it.sums[1](it.values)  # second group


def straggling(it, rank):
    while True:
        time.sleep(0.12 if rank == 2 else 0.1)
        it.sums[0](it.values)


if sys.argv[1] == "torch":
    from functools import partial

    import allhands.torch
    import torch
    import torch.distributed as dist

# Forked, so that PyTorch is imported once.
for job in sleeping, ring, wrong_tag, crossed, straggling:
    size = 3 if job is straggling else 2
    reservation = socket.socket()
    reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    reservation.bind(("127.0.0.1", 0))
    for rank in range(size):
        if not (process := os.fork()):
            library = WithTorch if sys.argv[1] == "torch" else WithNumPy
            job(library(rank, size, reservation.getsockname()[1]), rank)
            sys.exit("it was not stuck")
    os.write(1, f"job {job.__name__} {process}\n".encode())
os.wait()
