"""Computes pi as the area under 4 / (1 + x * x), from 0 to 1."""

import numpy as np
from mpi4py import MPI

comm = MPI.COMM_WORLD
rank, size = comm.Get_rank(), comm.Get_size()

strips = comm.bcast(100_000 if rank == 0 else None, root=0)
middles = (np.arange(rank, strips, size) + 0.5) / strips
area = np.array((4 / (1 + middles**2)).sum() / strips)
comm.Reduce(MPI.IN_PLACE if rank == 0 else area, area, op=MPI.SUM, root=0)

if rank == 0:
    print(f"pi {area:.9f}")
