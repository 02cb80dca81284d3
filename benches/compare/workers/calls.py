"""One rank that times each kind of call on NumPy arrays: `calls.py SOCKET numpy|mpi4py`.

README.md beside this file specifies the work, and calls.c is the same in C.
"""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from time import monotonic_ns
from typing import Any

import numpy as np
from numpy.typing import NDArray
from orders import serve

Floats = NDArray[np.float32]

MOST_FLOATS = 4 << 20
CHECKED_STRIDE = 1021


@dataclass(frozen=True)
class Library:
    """Where one library's method needs a lambda, the other's gets one too, at the same cost."""

    rank: int
    size: int
    barrier: Callable[[], object]
    send: Callable[[Floats, int, int], object]
    receive: Callable[[Floats, int, int], object]
    start_send: Callable[[Floats, int, int], Any]
    start_receive: Callable[[Floats, int, int], Any]
    wait: Callable[[Any], object]
    send_value: Callable[[object, int], object]
    receive_value: Callable[[int], object]
    broadcast: Callable[[Floats, int], object]
    reduce: Callable[[Floats, Floats, int], object]
    all_reduce: Callable[[Floats, Floats], object]
    reduce_scatter: Callable[[Floats, Floats], object]
    all_gather: Callable[[Floats, Floats], object]
    all_to_all: Callable[[Floats, Floats], object]


@contextmanager
def on_allhands() -> Iterator[Library]:
    import allhands

    with allhands.join() as comm:
        yield Library(
            comm.rank,
            comm.world_size,
            barrier=comm.barrier,
            send=comm.send,
            receive=comm.receive,
            start_send=comm.start_send,
            start_receive=comm.start_receive,
            wait=lambda transfer: transfer.wait(),
            send_value=comm.send_value,
            receive_value=lambda source: comm.receive_value(source),
            broadcast=comm.broadcast,
            reduce=lambda a, b, root: comm.reduce(a, "sum", root, out=b),
            all_reduce=lambda a, b: comm.all_reduce(a, out=b),
            reduce_scatter=lambda a, b: comm.reduce_scatter(a, out=b),
            all_gather=lambda a, b: comm.all_gather(a, out=b),
            all_to_all=lambda a, b: comm.all_to_all(a, out=b),
        )


@contextmanager
def on_mpi4py() -> Iterator[Library]:
    # Imported by name, so that this file's types can be checked where there is no MPI.
    mpi = import_module("mpi4py.MPI")
    comm, add = mpi.COMM_WORLD, mpi.SUM
    yield Library(
        comm.rank,
        comm.size,
        barrier=comm.Barrier,
        send=comm.Send,
        receive=comm.Recv,
        start_send=comm.Isend,
        start_receive=comm.Irecv,
        wait=lambda request: request.Wait(),
        send_value=comm.send,
        receive_value=lambda source: comm.recv(None, source),
        broadcast=comm.Bcast,
        reduce=lambda a, b, root: comm.Reduce(a, b, add, root),
        all_reduce=lambda a, b: comm.Allreduce(a, b),
        reduce_scatter=lambda a, b: comm.Reduce_scatter_block(a, b),
        all_gather=lambda a, b: comm.Allgather(a, b),
        all_to_all=lambda a, b: comm.Alltoall(a, b),
    )


class Calls:
    """The timed calls on two buffers. Slices are made beforehand, since making one takes time."""

    def __init__(self, library: Library, source: Floats, out: Floats) -> None:
        self.library, self.source, self.out = library, source, out
        self.rank, self.size, self.partner = (
            library.rank,
            library.size,
            library.rank ^ 1,
        )
        self.root = 0
        part = len(source) // self.size
        self.source_part, self.out_part = source[:part], out[:part]
        self.halves = list(zip(np.split(source, 2), np.split(out, 2), strict=True))

    def ping_pong(self) -> None:
        for turn in 0, 1:
            if turn == self.rank % 2:
                self.library.send(self.source, self.partner, 0)
            else:
                self.library.receive(self.out, self.partner, 0)

    def halo(self) -> None:
        library, rank, size = self.library, self.rank, self.size
        receives, sends = [], []
        for side, (source, out) in enumerate(self.halves):
            step = 1 if side else -1
            receives.append(library.start_receive(out, (rank - step) % size, side))
            sends.append(library.start_send(source, (rank + step) % size, side))
        for request in receives + sends:
            library.wait(request)

    def all_to_all(self) -> None:
        self.library.all_to_all(self.source, self.out)

    def all_gather(self) -> None:
        self.library.all_gather(self.source_part, self.out)

    def reduce_scatter(self) -> None:
        self.library.reduce_scatter(self.source, self.out_part)

    def all_reduce(self) -> None:
        self.library.all_reduce(self.source, self.out)

    def reduce(self) -> None:
        self.root = root = (self.root + 1) % self.size
        self.library.reduce(self.source, self.out, root)

    def broadcast(self) -> None:
        self.root = root = (self.root + 1) % self.size
        self.library.broadcast(self.source if root == self.rank else self.out, root)

    def object_round_trip(self) -> None:
        value = {"step": 1000, "loss": 0.25, "name": "worker"}
        if self.rank % 2:
            self.library.send_value(
                self.library.receive_value(self.partner), self.partner
            )
        else:
            self.library.send_value(value, self.partner)
            if self.library.receive_value(self.partner) != value:
                sys.exit("wrong result")

    def check(self, name: str, inputs: list[int]) -> None:
        """Reads few elements, so as to leave the caches as the calls left them."""
        match name, self.root == self.rank:
            case ("reduce", False) | ("broadcast", True) | ("object_round_trip", _):
                return
            case "ping_pong", _:
                parts = [inputs[self.partner]]
            case "halo", _:
                parts = [inputs[(self.rank + step) % self.size] for step in (1, -1)]
            case "all_to_all" | "all_gather", _:
                parts = inputs
            case "broadcast", _:
                parts = [inputs[self.root]]
            case _:
                parts = [sum(inputs)]
        result = self.out_part if name == "reduce_scatter" else self.out
        if (result.reshape(len(parts), -1)[:, ::-CHECKED_STRIDE].T != parts).any():
            sys.exit("wrong result")


class Worker:
    def __init__(self, library: Library) -> None:
        self.library, self.bursts = library, 0
        self.source = np.zeros(MOST_FLOATS, np.float32)
        self.out = np.zeros(MOST_FLOATS, np.float32)

    def burst(self, name: str, length: int, count: int) -> int:
        library, source = self.library, self.source[:length]
        calls = Calls(library, source, self.out[:length])
        call, elapsed_ns = getattr(calls, name), 0
        # The inputs change with each burst, so that a stale result shows.
        self.bursts += 1
        inputs = [rank + 1 + self.bursts % 2 for rank in range(library.size)]

        library.barrier()
        for _ in range(count):
            source.fill(inputs[library.rank])
            start_ns = monotonic_ns()
            call()
            elapsed_ns += monotonic_ns() - start_ns
        library.barrier()

        calls.check(name, inputs)
        return elapsed_ns


def main() -> None:
    socket_path, contender = sys.argv[1:]
    with {"numpy": on_allhands, "mpi4py": on_mpi4py}[contender]() as library:
        worker = Worker(library)
        bursts = {name: partial(worker.burst, name) for name in vars(Calls)}
        serve(socket_path, library.rank, library.size, bursts)


if __name__ == "__main__":
    main()
