"""Runs the ranks of a job as processes on this machine's loopback interface."""

import os
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from programs import Setup
from ways import Way


@dataclass
class Build:
    # The folder with `allhands` and `examples/program_rank`.
    folder: Path
    c_library: Path | None


@contextmanager
def running(command: list[Any], **options: Any) -> Iterator[subprocess.Popen[bytes]]:
    with subprocess.Popen(command, stdin=subprocess.DEVNULL, **options) as process:
        try:
            yield process
        finally:
            process.kill()


def variables(way: Way, setup: Setup, rank: int, server: str) -> dict[str, str]:
    if way.name.startswith("hub"):
        return {
            "FEDERATED_SERVER_ADDRESS": server,
            "FEDERATED_WORLD_SIZE": str(setup.size),
            "FEDERATED_RANK": str(rank),
            "FEDERATED_TRUST_SERVER": str(int(way.name == "hub-clear")),
        }
    settings = dict(setup.settings)
    if setup.ranks_per_host:
        settings["host"] = f"host-{rank // setup.ranks_per_host}"
    if way.name == "torch":
        settings["bind"] = "127.0.0.1"
    else:
        settings |= {"coordinator": server, "rank": str(rank)}
    found = {f"ALLHANDS_{key.upper()}": value for key, value in settings.items()}
    return found | ({"WORLD_SIZE": str(setup.size)} if way.name == "torch" else {})


def command(way: Way, seed: int, build: Build, folder: Path, rank: int) -> list[Any]:
    if way.script:
        script = Path(__file__).with_name(way.script)
        return [sys.executable, script, folder, str(rank), build.c_library or ""]
    # The async handle's calls run on a thread of their own, or on the caller's thread.
    is_local = way.name == "rust-async" and (seed + rank) % 2 == 1
    placement = "local" if is_local else "own"
    return [build.folder / "examples/program_rank", folder, str(rank), placement]


def run(
    way: Way, seed: int, setup: Setup, build: Build, folder: Path, patience: float
) -> str | None:
    """Returns once all ranks have ended, one has failed, or none has finished a step for `patience`."""
    environment = {
        name: value
        for name, value in os.environ.items()
        if not name.startswith(("ALLHANDS_", "FEDERATED_"))
    }
    environment |= {
        "RUST_LOG": "warn,allhands::thresholds=trace",
        "OMP_NUM_THREADS": "1",
        "RUST_BACKTRACE": "0",
    }
    with ExitStack() as stack:

        def start(
            name: object, command: list[Any], more: dict[str, str], **options: Any
        ) -> subprocess.Popen[bytes]:
            log = stack.enter_context(open(folder / f"{name}.log", "wb"))
            options |= {"env": environment | more, "stderr": log}
            return stack.enter_context(running(command, **options))

        address = ""
        if way.name != "torch":
            role = "hub" if way.name.startswith("hub") else "coordinator"
            options = [role, "-n", str(setup.size), "--listen", "127.0.0.1:0"]
            server = start(
                role, [build.folder / "allhands", *options], {}, stdout=subprocess.PIPE
            )
            if not (greeting := server.stdout and server.stdout.readline()):
                return f"the {role} did not start"
            address = greeting.decode().split()[-1]
        ranks = [
            start(
                r,
                command(way, seed, build, folder, r),
                variables(way, setup, r, address),
            )
            for r in range(setup.size)
        ]
        return watch(ranks, folder, patience)


def watch(
    ranks: list[subprocess.Popen[bytes]], folder: Path, patience: float
) -> str | None:
    written, deadline = -1, 0.0
    while True:
        statuses = [rank.poll() for rank in ranks]
        for rank, status in enumerate(statuses):
            if status:
                return f"rank {rank} ended with the status {status}"
        if None not in statuses:
            return None
        total = sum(file.stat().st_size for file in folder.glob("*.results"))
        if total > written:
            written, deadline = total, time.monotonic() + patience
        if time.monotonic() > deadline:
            return f"it hangs: no rank has finished a step for {patience:g} s"
        time.sleep(0.05)
