"""Rank 0 hands out ranges, and the others report the longest Collatz chain in each."""

from mpi4py import MPI

comm = MPI.COMM_WORLD
rank, size = comm.Get_rank(), comm.Get_size()
READY, RESULT, WORK, STOP = range(4)
ANY_SOURCE, ANY_TAG = MPI.ANY_SOURCE, MPI.ANY_TAG
status = MPI.Status()


def steps(number):
    count = 0
    while number != 1:
        number, count = 3 * number + 1 if number % 2 else number // 2, count + 1
    return count


done = 0
if rank == 0:
    tasks = [range(first, first + 500) for first in range(1, 10_000, 500)]
    results, working = [], size - 1
    while working:
        report = comm.recv(source=ANY_SOURCE, tag=ANY_TAG, status=status)
        if status.Get_tag() == RESULT:
            results.append(report)
        if tasks:
            comm.send(tasks.pop(), dest=status.Get_source(), tag=WORK)
        else:
            comm.send(None, dest=status.Get_source(), tag=STOP)
            working -= 1
else:
    comm.send(None, dest=0, tag=READY)
    while True:
        task = comm.recv(source=0, tag=ANY_TAG, status=status)
        if status.Get_tag() == STOP:
            break
        comm.send(max((steps(it), it) for it in task), dest=0, tag=RESULT)
        done += 1

counts = comm.gather(done, root=0)
if rank == 0:
    print(f"{sum(counts)} tasks, longest {max(results)}")
