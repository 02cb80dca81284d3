"""`rank.py PLAN ROUNDS`: one of the two ranks that `compare.py` starts.

The libraries take turns. Each turn is an untimed call and then a timed one, as in a loop, and the
slower rank's time counts.
"""

import json
import sys
import time
from collections.abc import Callable
from typing import Any

import allhands
import torch
import torch.distributed as dist
from allhands.torch import CompressionState, compress_hook
from resnet import resnet18
from torch.nn.parallel import DistributedDataParallel

IMAGES_PER_STEP = 32
#: How far a sum of two values below 1 may be off.
TOLERANCES = {"gloo": 0, "exact": 0, "bf16": 0.02, "int8": 0.04, "int4": 0.6}

#: Does the work once, and returns its seconds.
Work = Callable[[], float]


def all_reduce(mib: int, kind: Any, group: Any) -> Work:
    torch.manual_seed(0)
    terms = torch.rand(2, mib << 18)
    values, exact = torch.empty(mib << 18), terms.sum(0)
    compressor = None if kind in ("gloo", "exact") else allhands.Compressor(kind)

    def run() -> float:
        values.copy_(terms[dist.get_rank()])
        dist.barrier()
        start = time.perf_counter()
        if compressor:
            group.member._comm.all_reduce(values.numpy(), compression=compressor)
        else:
            dist.all_reduce(values, group=group)
        seconds = time.perf_counter() - start
        # Or the check would take the core from a rank that is still at work.
        dist.barrier()
        assert (values - exact).abs().max() <= TOLERANCES[kind], "a wrong sum"
        return seconds

    return run


def training_step(kind: Any, group: Any) -> Work:
    model = DistributedDataParallel(resnet18(classes=10), process_group=group)
    if kind not in ("gloo", "exact"):
        model.register_comm_hook(CompressionState(kind), compress_hook)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
    torch.manual_seed(dist.get_rank())
    images = torch.randn(IMAGES_PER_STEP, 3, 32, 32)
    labels = torch.randint(10, [IMAGES_PER_STEP])

    def run() -> float:
        dist.barrier()
        start = time.perf_counter()
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(images), labels).backward()
        optimizer.step()
        return time.perf_counter() - start

    # DDP rearranges its buckets in the second step.
    run()
    return run


def main(plan: dict[str, list[str]], rounds: int) -> None:
    dist.init_process_group("allhands")
    gloo = dist.new_group(backend="gloo")
    times = {}
    for name, compressions in plan.items():
        groups = {"gloo": gloo} | dict.fromkeys(compressions, dist.group.WORLD)
        works = [
            all_reduce(int(name.split()[0]), *it)
            if "MiB" in name
            else training_step(*it)
            for it in groups.items()
        ]
        seconds = torch.tensor(
            [[(work(), work())[1] for work in works] for _ in range(rounds)]
        )
        dist.all_reduce(seconds, dist.ReduceOp.MAX)
        times[name] = dict(zip(groups, seconds.T.tolist(), strict=True))
    print(json.dumps(times))
    dist.destroy_process_group()


if __name__ == "__main__":
    main(json.loads(sys.argv[1]), int(sys.argv[2]))
