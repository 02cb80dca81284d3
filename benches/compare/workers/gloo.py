"""One rank of Gloo: `gloo.py SOCKET RANK WORLD_SIZE OWN_IP STORE_FILE`.

README.md beside this file specifies the work. Calls go straight to the process group,
past the argument checks and logging of `torch.distributed`'s functions.
"""

# Only the peers' environment has these packages.
# mypy: disable-error-code="import-not-found"

import socket
import sys
import time

import numpy as np
import torch
import torch.distributed as dist

PERIOD = 1021


def ramp(first: float, step: float) -> torch.Tensor:
    return first + step * torch.arange(PERIOD, dtype=torch.float32)


def split_into_periods(values: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    whole = len(values) // PERIOD
    return values[: whole * PERIOD].view(whole, PERIOD), values[whole * PERIOD :]


def check(values: torch.Tensor, period: torch.Tensor) -> None:
    rows, rest = split_into_periods(values)
    if not (np.all(rows.numpy() == period.numpy()) and rest.equal(period[: len(rest)])):
        sys.exit("wrong result")


class Buffer:
    """Keeps its capacity from order to order, so that no timed call meets a new page."""

    def __init__(self) -> None:
        self.values = torch.empty(0)

    def filled(self, length: int, period: torch.Tensor) -> torch.Tensor:
        if len(self.values) < length:
            self.values = torch.empty(length)
        rows, rest = split_into_periods(self.values[:length])
        rows.copy_(period)
        rest.copy_(period[: len(rest)])
        return self.values[:length]


class Worker:
    def __init__(self, rank: int, world_size: int, own_ip: str, store: str) -> None:
        gloo = dist.ProcessGroupGloo
        options = gloo._Options()
        options._devices = [gloo.create_device(hostname=own_ip)]
        self.group = gloo(dist.FileStore(store, world_size), rank, world_size, options)
        self.rank, self.world_size = rank, world_size
        self.data, self.part = Buffer(), Buffer()

    def all_reduce_burst(self, length: int, calls: int) -> int:
        data = self.data.filled(length, ramp(self.rank + 1, 1))
        tensors, options = [data], dist.AllreduceOptions()

        start_ns = self.start()
        for _ in range(calls):
            self.group.allreduce(tensors, options).wait()
        elapsed_ns = self.stop(start_ns)

        step = float(self.world_size**calls)
        check(data, ramp(step * (self.world_size + 1) / 2, step))
        return elapsed_ns

    def broadcast_burst(self, length: int, calls: int) -> int:
        data = self.data.filled(length, ramp(self.rank + 1, 1))
        tensors, options, floats = [data], dist.BroadcastOptions(), data.numpy().data

        start_ns = self.start()
        for call in range(calls):
            options.rootRank = root = call % self.world_size
            if self.rank == root:
                floats[0] += 1
            self.group.broadcast(tensors, options).wait()
        elapsed_ns = self.stop(start_ns)

        floats[0] -= calls
        check(data, ramp(1, 1))
        return elapsed_ns

    def all_gather_burst(self, length: int, calls: int) -> int:
        part = self.part.filled(length // self.world_size, ramp(self.rank + 1, 1))
        everything, floats = self.data.filled(length, ramp(0, 0)), part.numpy().data

        start_ns = self.start()
        for _ in range(calls):
            floats[0] += 1
            self.group._allgather_base(everything, part).wait()
        elapsed_ns = self.stop(start_ns)

        for rank, gathered in enumerate(everything.chunk(self.world_size)):
            gathered[0] -= calls
            check(gathered, ramp(rank + 1, 1))
        return elapsed_ns

    def start(self) -> int:
        self.group.allreduce([torch.zeros(self.world_size)]).wait()
        return time.monotonic_ns()

    def stop(self, start_ns: int) -> int:
        elapsed_ns = time.monotonic_ns() - start_ns
        self.group.allreduce([torch.zeros(self.world_size)]).wait()
        return elapsed_ns


def main() -> None:
    socket_path, rank, world_size, own_ip, store = sys.argv[1:]
    # As torchrun does when ranks share a host.
    torch.set_num_threads(1)
    worker = Worker(int(rank), int(world_size), own_ip, store)
    burst_named = {
        "all_reduce": worker.all_reduce_burst,
        "broadcast": worker.broadcast_burst,
        "all_gather": worker.all_gather_burst,
    }
    with socket.socket(socket.AF_UNIX) as harness:
        harness.connect(socket_path)
        replies = harness.makefile("w")
        print(worker.group.rank(), worker.group.size(), file=replies, flush=True)
        for order in harness.makefile():
            collective, size, calls, bursts = order.split()
            burst = burst_named[collective]
            times = [burst(int(size) // 4, int(calls)) for _ in range(int(bursts))]
            print(*times, file=replies, flush=True)


if __name__ == "__main__":
    main()
