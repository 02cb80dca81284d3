"""Heat spreads over a plate, of which each rank has some rows and two rows of halo."""

import allhands
import numpy as np

comm = allhands.join()
rank, size = comm.rank, comm.world_size
NOBODY = None
above = rank - 1 if rank > 0 else NOBODY
below = rank + 1 if rank < size - 1 else NOBODY

rows = np.zeros((12 // size + 2, 10_000))
if rank == 0:
    rows[0] = 100
for _ in range(50):
    comm.send_receive(rows[1], above, out=rows[-1], source=below)
    comm.send_receive(rows[-2], below, out=rows[0], source=above)
    around = rows[:-2, 1:-1] + rows[2:, 1:-1] + rows[1:-1, :-2] + rows[1:-1, 2:]
    rows[1:-1, 1:-1] = around / 4

heat = np.array(rows[1:-1].sum())
comm.all_reduce(heat, op="sum")
if rank == 0:
    print(f"heat {heat:.2f}")
