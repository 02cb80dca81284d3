"""A small model's training step and an all-reduce, while other processes keep every core busy."""

import os
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from statistics import median

import torch
import torch.distributed as dist
from torch import nn
from turns import in_turn, ratio, report

BUSY_PROCESSES_PER_CORE = 1, 4
REPEATS, ROUNDS = 30, 9
# It ends with its parent.
BUSY_LOOP = (
    "import os\nparent = os.getppid()\nwhile os.getppid() == parent: sum(range(99999))"
)


def training_steps(group: dist.ProcessGroup) -> Callable[[], None]:
    layers = (
        nn.Linear(64, 256),
        nn.ReLU(),
        nn.Linear(256, 256),
        nn.ReLU(),
        nn.Linear(256, 10),
    )
    model = nn.parallel.DistributedDataParallel(
        nn.Sequential(*layers), process_group=group
    )
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    inputs, labels = torch.randn(32, 64), torch.randint(10, [32])

    def run() -> None:
        for _ in range(REPEATS):
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(inputs), labels).backward()
            optimizer.step()

    return run


def all_reduces(group: dist.ProcessGroup) -> Callable[[], None]:
    values = torch.zeros(1 << 19)

    def run() -> None:
        for _ in range(REPEATS):
            dist.all_reduce(values, group=group)

    return run


@contextmanager
def busy_processes(count: int) -> Iterator[None]:
    with ExitStack() as stack:
        for _ in range(count if dist.get_rank() == 0 else 0):
            process = subprocess.Popen([sys.executable, "-c", BUSY_LOOP])
            stack.callback(stack.enter_context(process).kill)
        yield


def main() -> None:
    dist.init_process_group("allhands")
    groups = {"allhands": dist.group.WORLD, "Gloo": dist.new_group(backend="gloo")}
    report(f"Transport: {os.environ['ALLHANDS_TRANSPORT']}")
    report(
        "| Busy processes a core | Work | Gloo | allhands | Ratio |\n|--:|---|--:|--:|--:|"
    )
    shares = []
    for load in BUSY_PROCESSES_PER_CORE:
        for title, work in (
            ("DDP step", training_steps),
            ("2 MiB all-reduce", all_reduces),
        ):
            works = {name: work(group) for name, group in groups.items()}
            with busy_processes(load * len(os.sched_getaffinity(0))):
                times = in_turn(works, ROUNDS)
            shares.append(ratio(times, "allhands", "Gloo"))
            millis = (
                f"{median(times[it]) / REPEATS * 1e3:.2f} ms"
                for it in ("Gloo", "allhands")
            )
            report(f"| {load} | {title} | {' | '.join(millis)} | {shares[-1]:.2f} |")
    dist.destroy_process_group()
    if max(shares) > 1:
        sys.exit("allhands was slower than Gloo")


if __name__ == "__main__":
    main()
