"""Finds a matrix's largest eigenvalue by repeated products. Each rank has some rows."""

import allhands
import numpy as np

comm = allhands.join()
rank, size = comm.rank, comm.world_size

blocks = None
if rank == 0:
    blocks = np.split(np.minimum.outer(np.arange(1.0, 13), np.arange(1.0, 13)), size)
rows = comm.scatter_value(blocks, root=0)

vector = np.ones(12)
for _ in range(30):
    part = rows @ (vector / np.linalg.norm(vector))
    comm.all_gather(part, out=vector)

if rank == 0:
    print(f"eigenvalue {np.linalg.norm(vector):.6f}")
