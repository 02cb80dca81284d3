"""Computes pi as the area under 4 / (1 + x * x), from 0 to 1."""

import allhands
import numpy as np

comm = allhands.join()
rank, size = comm.rank, comm.world_size

strips = comm.broadcast_value(100_000 if rank == 0 else None, root=0)
middles = (np.arange(rank, strips, size) + 0.5) / strips
area = np.array((4 / (1 + middles**2)).sum() / strips)
comm.reduce(area, op="sum", root=0)

if rank == 0:
    print(f"pi {area:.9f}")
