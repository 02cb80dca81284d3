#!/usr/bin/env python3
"""Runs random programs through every way into the library, and compares their results with NumPy's.

docs/testing.md says what it needs and what it covers.
"""

import argparse
import itertools
import os
import shlex
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import processes
import thresholds
from job import Entry, Job
from programs import PROGRAMS, SHORT_PROGRAMS, draw_job, draw_setup
from step import read_records
from ways import WAYS, Way

TARGET = thresholds.ROOT / os.environ.get("CARGO_TARGET_DIR", "target")


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add, names = parser.add_argument, [way.name for way in WAYS]
    add("--ways", nargs="+", choices=names, default=names)
    add("--minutes", type=float, help="run one seed after another for this long")
    add("--seed", type=int, help="the only seed, or with --minutes the first")
    add("--programs", nargs="+", choices=PROGRAMS)
    add(
        "--build",
        type=Path,
        default=TARGET / "debug",
        help="the folder with allhands and examples/program_rank",
    )
    add(
        "--c-library",
        type=Path,
        default=next(TARGET.glob("capi/*/debug/liballhands.so"), None),
        help="by default the one that capi/check has built",
    )
    add(
        "--patience",
        type=float,
        default=60,
        help="the seconds without a finished step that count as a hang",
    )
    options = parser.parse_args()
    for file in "allhands", "examples/program_rank":
        if not (options.build / file).exists():
            parser.error(f"{options.build / file} is missing; `cargo test` builds it")
    if "c" in options.ways and not options.c_library:
        parser.error("the way `c` needs --c-library, or a run of capi/check")
    return options


def jobs(options: argparse.Namespace) -> Iterator[tuple[Way, int]]:
    ways = [way for way in WAYS if way.name in options.ways]
    if options.minutes is not None:
        end = time.monotonic() + 60 * options.minutes
        for seed in itertools.count(options.seed or 0):
            for way in ways:
                if time.monotonic() > end:
                    return
                yield way, seed
    for way in ways:
        for seed in way.quick_seeds if options.seed is None else [options.seed]:
            yield way, seed


def describe(rank: int, number: int, entry: Entry) -> str:
    return f"rank {rank}, step {number}, in the program {entry.program}: {entry.step}"


def differences(job: Job, folder: Path) -> Iterator[tuple[Entry, str]]:
    """For each rank, its first step that has a wrong result or none."""
    for rank, entries in enumerate(job.entries):
        file = folder / f"{rank}.results"
        results = dict(read_records(file.read_bytes() if file.exists() else b""))
        for number, entry in enumerate(entries):
            parts = results.get(number)
            if fault := "it did not finish" if parts is None else entry.check(parts):
                yield entry, f"{describe(rank, number, entry)}\n    {fault}"
                break


def run_job(way: Way, seed: int, options: argparse.Namespace) -> set[str]:
    """Returns the thresholds that the job has crossed, or exits if it has failed."""
    began, setup = time.monotonic(), draw_setup(seed)
    is_short = seed > 0 and options.seed is None and options.minutes is None
    names = options.programs or (SHORT_PROGRAMS if is_short else [*PROGRAMS])
    job = draw_job(way, seed, setup.size, names)
    build = processes.Build(options.build, options.c_library)
    with tempfile.TemporaryDirectory(prefix="allhands-programs-") as name:
        job.write(folder := Path(name))
        failure = processes.run(way, seed, setup, build, folder, options.patience)
        found = [*differences(job, folder)]
        logs = {it.name: it.read_text() for it in sorted(folder.glob("*.log"))}
    if any("deadlock" in log for log in logs.values()):
        failure = failure or "a deadlock was logged, but the job has none"
    if failure or found:
        for file, log in logs.items():
            lines = [line for line in log.splitlines() if not thresholds.logged(line)]
            print(*(f"{file}: {line}\n" for line in lines[-12:]), sep="", end="")
        print(
            f"FAILED: {way.name}, seed {seed}, {setup}: {failure or 'a result differs'}"
        )
        print(*(text for _, text in found), sep="\n")
        replay = [sys.executable, sys.argv[0], "--ways", way.name, "--seed", str(seed)]
        replay += ["--build", str(options.build)]
        replay += ["--c-library", str(options.c_library)] if way.name == "c" else []
        replay += ["--programs", *names] if names != [*PROGRAMS] else []
        print(f"To replay it: {shlex.join(replay)}")
        sys.exit("With `--programs NAME`, only that program is run.")
    steps, seconds = sum(map(len, job.entries)), time.monotonic() - began
    print(
        f"{way.name}, seed {seed}, {setup}: {steps} steps in {seconds:.1f} s",
        flush=True,
    )
    return thresholds.logged("".join(logs.values()))


def main() -> None:
    options = parse_options()
    if missing := thresholds.collectives_not_drawn():
        sys.exit(f"The generator does not draw these collectives: {sorted(missing)}")
    crossed: dict[str, set[str]] = {}
    for way, seed in jobs(options):
        crossed.setdefault(way.name, set()).update(run_job(way, seed, options))

    listed, by_any = thresholds.listed(), set[str]().union(*crossed.values())
    for name in sorted(listed):
        ways = [way for way, names in crossed.items() if name in names]
        print(f"{name:40} crossed by {', '.join(ways) or 'none'}")
    if unlisted := thresholds.unlisted(by_any):
        sys.exit(f"docs/testing.md does not list these thresholds: {sorted(unlisted)}")
    # A part of the ways, seeds or programs is not meant to cross them all.
    is_whole = {"rust-blocking", "rust-async", "hub-clear"} <= set(options.ways)
    is_whole &= options.seed is None and options.programs is None
    if is_whole and (missed := listed - by_any):
        sys.exit(f"No job has crossed these thresholds: {sorted(missed)}")
    print("passed")


if __name__ == "__main__":
    main()
