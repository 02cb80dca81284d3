"""Times contenders in turn, since the machine's speed drifts."""

import time
from collections.abc import Callable, Mapping
from statistics import median

import torch
import torch.distributed as dist

#: For each contender, the slower rank's seconds in each round.
Times = dict[str, list[float]]


def in_turn(works: Mapping[str, Callable[[], object]], rounds: int) -> Times:
    """The first round only warms up, and the order rotates."""
    names, seconds = list(works), torch.zeros(len(works), 1 + rounds)
    for number in range(1 + rounds):
        for turn in range(len(names)):
            index = (number + turn) % len(names)
            dist.barrier()
            start = time.perf_counter()
            works[names[index]]()
            seconds[index, number] = time.perf_counter() - start
    dist.all_reduce(seconds, dist.ReduceOp.MAX)
    return dict(zip(names, seconds[:, 1:].tolist(), strict=True))


def ratio(times: Times, subject: str, baseline: str) -> float:
    return median(a / b for a, b in zip(times[subject], times[baseline], strict=True))


def report(line: str) -> None:
    if dist.get_rank() == 0:
        print(line, flush=True)
