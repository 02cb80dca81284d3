"""Times how long a `kill -9` holds up the other ranks of the DDP example.

    python benches/torch_recovery.py

It needs the Python package and PyTorch. The time runs from the kill until both survivors have the
same state again, and are about to train.
"""

import os
import re
import signal
import statistics
import subprocess
import sys
import time
from pathlib import Path

EXAMPLE = Path(__file__).parents[1] / "python/examples/ddp_recovery.py"
LAUNCHER = [sys.executable, "-m", "allhands", "run", "-n3", "--min-ranks=2", "--"]
ROUNDS = 5


def seconds_lost(victim: int) -> float:
    command = [*LAUNCHER, sys.executable, str(EXAMPLE), "1500"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as job:
        assert job.stdout
        places = filter(None, map(re.compile(r"(\d+) is rank (\d)").search, job.stdout))
        processes = {int(it[2]): int(it[1]) for it in (next(places) for _ in range(3))}
        time.sleep(0.5)
        start = time.monotonic()
        os.kill(processes[victim], signal.SIGKILL)
        next(places), next(places)
        seconds = time.monotonic() - start
        first, second = re.findall(r"add up to (\S+)", job.stdout.read())
    assert first == second and job.returncode == 0
    return seconds


for rank in 0, 2:
    times = [seconds_lost(rank) for _ in range(ROUNDS)]
    print(
        f"rank {rank}: median {statistics.median(times):.2f} s, worst {max(times):.2f} s"
    )
