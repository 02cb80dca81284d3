"""Times how long the loss of rank 0, with its coordinator, holds up the other ranks: twice in a row.

    python benches/takeover.py RANKS COMMAND...

It starts the ranks as `mpiexec` and `env://` would. The command must print a line with "of N" whenever
it has begun to work in a group of N, and keep working.
"""

import os
import re
import socket
import subprocess
import sys
import time
from contextlib import ExitStack

ROUNDS = 5
SIZE, COMMAND = int(sys.argv[1]), sys.argv[2:]


def start(stack: ExitStack, rank: int, port: int) -> subprocess.Popen[str]:
    variables = {
        "PMI_RANK": rank,
        "PMI_SIZE": SIZE,
        "ALLHANDS_COORDINATOR": f"127.0.0.1:{port}",
        "RANK": rank,
        "WORLD_SIZE": SIZE,
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": port,
        "OMP_NUM_THREADS": 1,
        "PYTHONUNBUFFERED": 1,
    }
    environment = os.environ | {name: str(value) for name, value in variables.items()}
    process = subprocess.Popen(
        COMMAND,
        env=environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        text=True,
    )
    stack.enter_context(process)
    stack.callback(process.kill)
    return process


def await_group(ranks: list[subprocess.Popen[str]]) -> None:
    for rank in ranks:
        if not any(re.search(rf"of {len(ranks)}\b", it) for it in rank.stdout or []):
            sys.exit(f"a rank ended with status {rank.wait()}")


def seconds_lost() -> list[float]:
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    with ExitStack() as stack:
        ranks, times = [start(stack, rank, port) for rank in range(SIZE)], []
        await_group(ranks)
        for _ in range(2):
            time.sleep(0.3)
            began = time.monotonic()
            ranks.pop(0).kill()
            await_group(ranks)
            times.append(time.monotonic() - began)
        return times


first, second = map(max, zip(*(seconds_lost() for _ in range(ROUNDS)), strict=True))
print(f"at worst {first:.2f} s, and then {second:.2f} s")
