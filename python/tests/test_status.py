"""A bare `allhands status`, on jobs that were started with no thought of it."""

import json
import os
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
from support import COMMAND, PATIENCE, started

PROGRAM = Path(__file__).with_name("stuck.py")
# Each {mark} stands for the source line with that comment.
CAUSES = {
    "sleeping": r"rank 0 waits for rank 1 \(host .* at {waits for the sleeper}; "
    r"rank 1 made its last call [\d.]+ s ago: #0 all_reduce.* at {last call}$",
    "ring": "^deadlock.* rank 0 waits for rank 1 in receive from rank 1 with tag 7 at {ring}; "
    "rank 1 waits for rank 0 in receive from rank 0 with tag 7 at {ring}$",
    "wrong_tag": r"^deadlock.* with tag 2 at {wrong tag} \(a message from rank 1 with tag 1 "
    r"lies unreceived\); rank 1 waits for rank 0 in .* at {after the send}$",
    "crossed": "^deadlock.* at {first group} in sub-group 1; .* at {second group} in sub-group 2$",
    "straggling": "^rank 2 is the straggler$",
}


def source_line(mark):
    lines = enumerate(PROGRAM.read_text().splitlines(), 1)
    (number,) = (number for number, line in lines if line.endswith(f"# {mark[1]}"))
    return re.escape(f"{PROGRAM}:{number}")


def causes_by_process():
    """Other jobs of this user may show up too."""
    status = subprocess.run(
        [*COMMAND, "status", "--json"], capture_output=True, text=True, check=False
    )
    jobs = map(json.loads, status.stdout.splitlines())
    return [(it["process"], cause_of(job)) for job in jobs for it in job["ranks"]]


def cause_of(job):
    is_slow = job["cause"] is None and job["straggler"] is not None
    return f"rank {job['straggler']} is the straggler" if is_slow else job["cause"]


@pytest.mark.skipif(sys.platform != "linux", reason="jobs are found through /proc")
@pytest.mark.parametrize("library", ["numpy", "torch"])
def test_it_names_the_cause_and_its_lines_or_the_straggler(library):
    pytest.importorskip(library)
    with started(sys.executable, PROGRAM, library) as starter:
        lines = (line.split() for line in starter.stdout if line.startswith("job"))
        jobs = {
            int(process): name for _, name, process in (next(lines) for _ in CAUSES)
        }
        deadline, causes = time.monotonic() + PATIENCE, []

        def is_named(process):
            pattern = re.sub("{(.*?)}", source_line, CAUSES[jobs[process]])
            return any(
                it == process and re.search(pattern, c or "") for it, c in causes
            )

        while not all(map(is_named, jobs)):
            assert time.monotonic() < deadline and starter.poll() is None, causes
            causes = [it for it in causes_by_process() if it[0] in jobs]
        assert len(causes) == len(jobs), causes
        os.killpg(starter.pid, signal.SIGKILL)
        warnings = starter.stdout.read()
    assert warnings.count("to look, run `allhands status`") >= 3, warnings
    assert not jobs.keys() & dict(causes_by_process())
