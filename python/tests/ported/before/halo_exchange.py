"""Heat spreads over a plate, of which each rank has some rows and two rows of halo."""

import numpy as np
from mpi4py import MPI

comm = MPI.COMM_WORLD
rank, size = comm.Get_rank(), comm.Get_size()
NOBODY = MPI.PROC_NULL
above = rank - 1 if rank > 0 else NOBODY
below = rank + 1 if rank < size - 1 else NOBODY

rows = np.zeros((12 // size + 2, 10_000))
if rank == 0:
    rows[0] = 100
for _ in range(50):
    comm.Sendrecv(rows[1], above, recvbuf=rows[-1], source=below)
    comm.Sendrecv(rows[-2], below, recvbuf=rows[0], source=above)
    around = rows[:-2, 1:-1] + rows[2:, 1:-1] + rows[1:-1, :-2] + rows[1:-1, 2:]
    rows[1:-1, 1:-1] = around / 4

heat = np.array(rows[1:-1].sum())
comm.Allreduce(MPI.IN_PLACE, heat, op=MPI.SUM)
if rank == 0:
    print(f"heat {heat:.2f}")
