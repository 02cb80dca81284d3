"""The checks that can find a bug, as commands on the planted copy of the source."""

import json
import os
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
TARGET = ROOT / os.environ.get("CARGO_TARGET_DIR", "target")
COPY = TARGET / "planted/source"
BUILT = TARGET / "planted/debug"
# The copy shares the dependencies of the usual build. Leaving its own code unoptimised keeps the
# two builds of that apart, and saves more time than the checks lose.
CARGO = [
    "cargo",
    f"--config=build.build-dir='{TARGET}'",
    "--config=profile.dev.package.allhands.opt-level=0",
]
MAX_SEEDS = 6000
SEEDS_AT_ONCE = 20


def run(command: list[str], bug: int | None = None) -> subprocess.CompletedProcess[str]:
    variables = {
        **os.environ,
        "CARGO_TARGET_DIR": str(BUILT.parent),
        "RUST_BACKTRACE": "0",
    }
    if bug is not None:
        variables["PLANTED"] = str(bug)
    return subprocess.run(
        command, cwd=COPY, env=variables, capture_output=True, text=True, check=False
    )


@dataclass(frozen=True)
class Seeds:
    def search(self, bug: int) -> list[str] | None:
        """Returns a command that fails with the bug, if there is one."""
        sim = [str(BUILT / "allhands"), "sim"]
        for first in range(0, MAX_SEEDS, SEEDS_AT_ONCE):
            seeds = f"{first}..{first + SEEDS_AT_ONCE}"
            failures = json.loads(run([*sim, "--json", "--seeds", seeds], bug).stdout)[
                "failures"
            ]
            if failures:
                return [*sim, "--seeds", failures[0]["replay"].split()[-1]]
        return None


@dataclass(frozen=True)
class Test:
    # A folder under tests, or "lib".
    suite: str
    name: str

    def search(self, bug: int) -> list[str] | None:
        suite = "--lib" if self.suite == "lib" else f"--test={self.suite}"
        command = [*CARGO, "test", suite, self.name]
        return command if run(command, bug).returncode else None


@dataclass(frozen=True)
class Program:
    way: str
    name: str

    def search(self, bug: int) -> list[str] | None:
        options = [f"--build={BUILT}", f"--ways={self.way}", "--seed=0"]
        command = [
            sys.executable,
            "tests/programs/run.py",
            *options,
            "--programs",
            self.name,
        ]
        return command if run(command, bug).returncode else None


Check = Seeds | Test | Program
