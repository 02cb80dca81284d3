"""Rank 0 hands out ranges, and the others report the longest Collatz chain in each."""

import allhands

comm = allhands.join()
rank, size = comm.rank, comm.world_size
READY, RESULT, WORK, STOP = range(4)
ANY_SOURCE, ANY_TAG = allhands.ANY_SOURCE, allhands.ANY_TAG
status = allhands.MessageStatus()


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
        report = comm.receive_value(source=ANY_SOURCE, tag=ANY_TAG, status=status)
        if status.tag == RESULT:
            results.append(report)
        if tasks:
            comm.send_value(tasks.pop(), to=status.source, tag=WORK)
        else:
            comm.send_value(None, to=status.source, tag=STOP)
            working -= 1
else:
    comm.send_value(None, to=0, tag=READY)
    while True:
        task = comm.receive_value(source=0, tag=ANY_TAG, status=status)
        if status.tag == STOP:
            break
        comm.send_value(max((steps(it), it) for it in task), to=0, tag=RESULT)
        done += 1

counts = comm.gather_value(done, root=0)
if rank == 0:
    print(f"{sum(counts)} tasks, longest {max(results)}")
