"""One rank of Gloo: `gloo.py SOCKET RANK WORLD_SIZE OWN_IP STORE_FILE`.

README.md beside this file specifies the work. Calls go straight to the process group,
past the argument checks and logging of `torch.distributed`'s functions.
"""

import sys
from typing import Any

import torch
import torch.distributed as dist
from method import Buffer, Stopwatch, check, check_sums, ramp
from orders import serve


class Worker:
    def __init__(self, rank: int, world_size: int, own_ip: str, store: str) -> None:
        # Its stubs lack most of its methods.
        gloo: Any = dist.ProcessGroupGloo
        options = gloo._Options()
        options._devices = [gloo.create_device(hostname=own_ip)]
        self.group = gloo(dist.FileStore(store, world_size), rank, world_size, options)
        self.rank, self.world_size = rank, world_size
        self.data, self.part = Buffer(), Buffer()
        self.watch = Stopwatch(
            lambda: self.group.allreduce([torch.zeros(world_size)]).wait()
        )

    def all_reduce_burst(self, length: int, calls: int) -> int:
        data = self.data.filled(length, ramp(self.rank + 1, 1))
        tensors, options = [data], dist.AllreduceOptions()

        start_ns = self.watch.start()
        for _ in range(calls):
            self.group.allreduce(tensors, options).wait()
        elapsed_ns = self.watch.stop(start_ns)

        check_sums(data, self.world_size, calls)
        return elapsed_ns

    def broadcast_burst(self, length: int, calls: int) -> int:
        data = self.data.filled(length, ramp(self.rank + 1, 1))
        tensors, options, floats = [data], dist.BroadcastOptions(), data.numpy().data

        start_ns = self.watch.start()
        for call in range(calls):
            options.rootRank = root = call % self.world_size
            if self.rank == root:
                floats[0] += 1
            self.group.broadcast(tensors, options).wait()
        elapsed_ns = self.watch.stop(start_ns)

        floats[0] -= calls
        check(data, ramp(1, 1))
        return elapsed_ns

    def all_gather_burst(self, length: int, calls: int) -> int:
        part = self.part.filled(length // self.world_size, ramp(self.rank + 1, 1))
        everything, floats = self.data.filled(length, ramp(0, 0)), part.numpy().data

        start_ns = self.watch.start()
        for _ in range(calls):
            floats[0] += 1
            self.group._allgather_base(everything, part).wait()
        elapsed_ns = self.watch.stop(start_ns)

        for rank, gathered in enumerate(everything.chunk(self.world_size)):
            gathered[0] -= calls
            check(gathered, ramp(rank + 1, 1))
        return elapsed_ns


def main() -> None:
    socket_path, rank, world_size, own_ip, store = sys.argv[1:]
    worker = Worker(int(rank), int(world_size), own_ip, store)
    burst_named = {
        "all_reduce": worker.all_reduce_burst,
        "broadcast": worker.broadcast_burst,
        "all_gather": worker.all_gather_burst,
    }
    serve(socket_path, worker.group.rank(), worker.group.size(), burst_named)


if __name__ == "__main__":
    # As torchrun does when ranks share a host.
    torch.set_num_threads(1)
    main()
