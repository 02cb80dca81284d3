"""Finds a matrix's largest eigenvalue by repeated products. Each rank has some rows."""

import numpy as np
from mpi4py import MPI

comm = MPI.COMM_WORLD
rank, size = comm.Get_rank(), comm.Get_size()

blocks = None
if rank == 0:
    blocks = np.split(np.minimum.outer(np.arange(1.0, 13), np.arange(1.0, 13)), size)
rows = comm.scatter(blocks, root=0)

vector = np.ones(12)
for _ in range(30):
    part = rows @ (vector / np.linalg.norm(vector))
    comm.Allgather(part, vector)

if rank == 0:
    print(f"eigenvalue {np.linalg.norm(vector):.6f}")
