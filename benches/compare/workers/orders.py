"""How a worker in Python talks to the harness. README.md beside this file specifies the exchange."""

import socket
from collections.abc import Callable, Mapping

# Takes a length and a number of calls, and returns nanoseconds.
Burst = Callable[[int, int], int]


def serve(
    socket_path: str, rank: int, world_size: int, bursts_by_name: Mapping[str, Burst]
) -> None:
    with socket.socket(socket.AF_UNIX) as harness:
        harness.connect(socket_path)
        replies = harness.makefile("w")
        print(rank, world_size, file=replies, flush=True)
        for order in harness.makefile():
            name, size, calls, bursts = order.split()
            burst = bursts_by_name[name]
            times = [burst(int(size) // 4, int(calls)) for _ in range(int(bursts))]
            print(*times, file=replies, flush=True)
