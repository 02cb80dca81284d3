#!/usr/bin/env python3
"""Shows that the checks can fail: plants bugs in a copy of the source, and expects each found."""

import argparse
import shutil
import subprocess
import sys
import tempfile
import time
from functools import cache
from pathlib import Path

import service_bugs
from bugs import BUGS
from checks import CARGO, COPY, ROOT, Check, run
from patches import plant


def build() -> None:
    shutil.rmtree(COPY, ignore_errors=True)
    shutil.copytree(
        ROOT, COPY, ignore=shutil.ignore_patterns(".*", "target", "work", "fuzz")
    )
    plant(COPY / "src", [bug.patches for bug in BUGS])
    # With an example among the targets, the dependencies have the features of `cargo test`.
    result = run([*CARGO, "build", "--bin=allhands", "--example=program_rank"])
    if result.returncode:
        sys.exit(result.stderr)


@cache
def require_success_without_bugs(*command: str) -> None:
    if (result := run([*command])).returncode:
        sys.exit(
            f"{command} fails with no bug planted:\n{result.stdout}{result.stderr}"
        )


def is_found(bug: int, check: Check) -> bool:
    began, command = time.monotonic(), check.search(bug)
    if command:
        require_success_without_bugs(*command)
    verdict = f"found by {command[-1]}" if command else f"NOT FOUND by {check}"
    print(f"    {verdict}, in {time.monotonic() - began:.0f} s", flush=True)
    return command is not None


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "word", nargs="?", default="", help="only bugs with this in their names"
    )
    parser.add_argument(
        "--share", type=int, default=1, metavar="N", help="only every Nth bug"
    )
    parser.add_argument(
        "--check", action="store_true", help="only see that the patches fit"
    )
    options = parser.parse_args()
    if options.check:
        with tempfile.TemporaryDirectory() as copy:
            source = shutil.copytree(ROOT / "src", Path(copy) / "src")
            plant(source, [bug.patches for bug in BUGS])
            return service_bugs.copy_with_bugs(Path(copy))

    chosen = [
        (number, bug) for number, bug in enumerate(BUGS) if options.word in bug.name
    ]
    if options.share > 1:
        commit = subprocess.check_output(["git", "rev-parse", "HEAD"], cwd=ROOT)
        chosen = chosen[int(commit, 16) % options.share :: options.share]
    if not chosen:
        sys.exit("no bug was chosen")
    build()
    missed = 0
    for number, bug in chosen:
        print(bug.name, flush=True)
        missed += sum(not is_found(number, check) for check in bug.checks)
    sys.exit(f"{missed} checks have missed their bug" if missed else 0)


if __name__ == "__main__":
    main()
