"""One rank that calls as a Python program would, with all the checks on the way.

    from_python.py SOCKET numpy
    from_python.py SOCKET torch_allhands|torch_gloo RANK WORLD_SIZE STORE_FILE

README.md beside this file specifies the work.
"""

import sys
from collections.abc import Callable
from contextlib import nullcontext
from functools import cache, partial

import allhands.torch
import torch
import torch.distributed as dist
from method import Buffer, Stopwatch, check_sums, ramp
from orders import serve
from resnet import resnet18
from torch.nn.parallel import DistributedDataParallel

IMAGES_PER_STEP = 32


class Reducer:
    """`bind` gives the call that all-reduces a tensor."""

    def __init__(
        self,
        rank: int,
        world_size: int,
        bind: Callable[[torch.Tensor], Callable[[], object]],
    ) -> None:
        self.rank, self.world_size, self.bind = rank, world_size, bind
        self.data, self.watch = Buffer(), Stopwatch(bind(torch.zeros(world_size)))

    def burst(self, length: int, calls: int) -> int:
        data = self.data.filled(length, ramp(self.rank + 1, 1))
        all_reduce = self.bind(data)

        start_ns = self.watch.start()
        for _ in range(calls):
            all_reduce()
        elapsed_ns = self.watch.stop(start_ns)

        check_sums(data, self.world_size, calls)
        return elapsed_ns


@cache
def training() -> tuple[DistributedDataParallel, torch.optim.SGD]:
    torch.manual_seed(dist.get_rank())
    model = DistributedDataParallel(resnet18(classes=10))
    return model, torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)


def step_burst(length: int, calls: int, is_synced: bool) -> int:
    (model, optimizer), watch = training(), Stopwatch(dist.barrier)
    if sum(parameter.numel() for parameter in model.parameters()) != length:
        sys.exit("the model has another size")
    images = torch.randn(IMAGES_PER_STEP, 3, 32, 32)
    labels = torch.randint(10, [IMAGES_PER_STEP])

    start_ns = watch.start()
    for _ in range(calls):
        optimizer.zero_grad()
        with nullcontext() if is_synced else model.no_sync():
            torch.nn.functional.cross_entropy(model(images), labels).backward()
        optimizer.step()
    elapsed_ns = watch.stop(start_ns)

    sums = [float(it.grad.sum()) for it in model.parameters() if it.grad is not None]
    everyones = [sums] * dist.get_world_size()
    dist.all_gather_object(everyones, sums)
    if all(theirs == sums for theirs in everyones) != is_synced:
        sys.exit("wrong result")
    return elapsed_ns


def serve_numpy(socket_path: str) -> None:
    with allhands.join() as comm:
        place = comm.rank, comm.world_size
        reducer = Reducer(*place, lambda data: partial(comm.all_reduce, data.numpy()))
        serve(socket_path, *place, {"all_reduce": reducer.burst})


def serve_torch(
    socket_path: str, backend: str, rank: int, size: int, store: str
) -> None:
    dist.init_process_group(backend, f"file://{store}", rank=rank, world_size=size)
    reducer = Reducer(rank, size, lambda data: partial(dist.all_reduce, data))
    bursts = {
        "step": partial(step_burst, is_synced=True),
        "lone_step": partial(step_burst, is_synced=False),
    }
    serve(socket_path, rank, size, {"all_reduce": reducer.burst, **bursts})
    dist.destroy_process_group()


if __name__ == "__main__":
    # As torchrun does when ranks share a host.
    torch.set_num_threads(1)
    match sys.argv[1:]:
        case [path, "numpy"]:
            serve_numpy(path)
        case [path, name, rank, size, store]:
            serve_torch(path, name.removeprefix("torch_"), int(rank), int(size), store)
        case _:
            sys.exit(__doc__)
