#!/usr/bin/env python3
"""Shows that `allhands sim` can fail: plants bugs in a copy of the source, and expects each found.

One build holds them all, and the variable PLANTED switches one on. With `--check` it only
checks that each can still be planted.
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parents[2]
TARGET = ROOT / os.environ.get("CARGO_TARGET_DIR", "target") / "planted"
SEEDS = "0..3000"


class Bug(NamedTuple):
    name: str
    # For each file under src: an expression, and what the bug puts in its place.
    changes: list[tuple[str, str, str]]


FRAME_CHECK = (
    "protocol/frame.rs",
    "self.header(payload_bytes)",
    "[header[0], header[1], header[2], header[3], header[4], payload_bytes as u64]",
)
QUORUM = "actors/coordinator/forming/quorum.rs"
BUGS = [
    Bug("the signature check is skipped", [FRAME_CHECK]),
    Bug(
        "a stale frame is accepted",
        [
            FRAME_CHECK,
            # One call leaves a frame on the link, for the next to find.
            ("algorithms/fold.rs", "round.receive(partner, span)", "()"),
        ],
    ),
    Bug(
        "the wrong rank is blamed",
        [
            (
                "actors/coordinator/job/mod.rs",
                "Error::blaming(ErrorKind::RankLost, [rank], text)",
                "Error::blaming(ErrorKind::RankLost, [(rank + 1) % self.members.len()], text)",
            )
        ],
    ),
    Bug(
        "a silent coordinator is never given up",
        [("actors/rank/state.rs", "self.silence += self.heartbeat_period()", "()")],
    ),
    Bug(
        "a checksum is not compared",
        [
            (
                "transport/checksum.rs",
                "self.received.clone().finalize() != checksum",
                "false",
            )
        ],
    ),
    Bug(
        "a dropped rank may form a group of its own",
        [
            (
                "actors/coordinator/registry/regrouping.rs",
                "past.job != self.latest[&root].1",
                "false",
            )
        ],
    ),
    Bug(
        "a minority may take over",
        [(QUORUM, "is_majority(count, recovery.contains(0), size)", "true")],
    ),
    Bug(
        "either half may take over",
        [
            (
                QUORUM,
                "is_majority(count, recovery.contains(0), size)",
                "2 * count >= size",
            )
        ],
    ),
    Bug(
        "the coordinator takes a silent rank for dead",
        [(QUORUM, "!job.is_gone(rank)", "false")],
    ),
    Bug(
        "a deputy ignores that min_ranks lets the coordinator go on",
        [(QUORUM, "size.saturating_sub(count) < minimum", "true")],
    ),
    Bug(
        "a message on its way counts as a deadlock",
        [
            (
                "actors/coordinator/job/deadlock.rs",
                "Exchange::are_settled(ours, theirs)",
                "true",
            )
        ],
    ),
    Bug(
        "a departure that comes before join returns is forgotten",
        [
            (
                "actors/rank/links.rs",
                "self.forgotten.contains(&id)",
                "self.forgotten.contains(&id) || matches!(input, Input::Departed(_))",
            )
        ],
    ),
    Bug(
        "a process exits before its goodbye has been heard",
        [("communicator/rank/session.rs", "!threads.is_empty()", "false")],
    ),
    Bug(
        "a small send waits for room on the link",
        [
            (
                "engine/p2p/peer.rs",
                "!self.cannot_send && self.outgoing.copy_eager(&mut self.calls, out)",
                "false",
            ),
            ("engine/mod.rs", "self.messages.read_ahead()", "()"),
        ],
    ),
    Bug(
        "closing a sub-group waits for a rank that is closing another",
        [("actors/coordinator/job/mod.rs", "self.release_closers()", "()")],
    ),
    Bug(
        "a closing rank waits for a message that will never come",
        [("engine/mod.rs", "self.part_from(departure, false)", "()")],
    ),
    Bug(
        "survivors are told the wrong count of calls",
        [
            (
                "communicator/rank/regroup.rs",
                "world.stats().calls",
                "world.report().started",
            )
        ],
    ),
]


def plant(source: Path) -> None:
    numbers: dict[tuple[str, str, str], list[int]] = {}
    for number, bug in enumerate(BUGS):
        for change in bug.changes:
            numbers.setdefault(change, []).append(number)
    for (name, right, wrong), active in numbers.items():
        text = (source / name).read_text()
        if text.count(right) != 1:
            sys.exit(f"src/{name} no longer has `{right}` exactly once")
        switch = f"(if crate::is_planted(&{active}) {{ {wrong} }} else {{ {right} }})"
        (source / name).write_text(text.replace(right, switch))
    lib = source / "lib.rs"
    lib.write_text(
        f"#![allow(warnings)]\n{lib.read_text()}"
        "fn is_planted(numbers: &[usize]) -> bool {"
        '  std::env::var("PLANTED").is_ok_and(|it| numbers.contains(&it.parse().unwrap()))'
        "}"
    )


def build() -> Path:
    copy = TARGET / "source"
    shutil.rmtree(copy, ignore_errors=True)
    skipped = shutil.ignore_patterns(".*", "target", "work", "fuzz")
    shutil.copytree(ROOT, copy, ignore=skipped)
    plant(copy / "src")
    options = ["--quiet", "--no-default-features", "--features=cli,sim"]
    subprocess.run(
        ["cargo", "build", *options, f"--target-dir={TARGET}"],
        cwd=copy,
        check=True,
    )
    return TARGET / "debug/allhands"


def findings(program: Path, variables: dict[str, str]) -> tuple[int, str]:
    """How many seeds broke a promise, and how the first did."""
    command = [str(program), "sim", "--json", "--seeds", SEEDS]
    result = subprocess.run(command, env=variables, capture_output=True, check=False)
    summary = json.loads(result.stdout)
    first = [failure["violations"][0] for failure in summary["failures"][:1]]
    return summary["violations"], "".join(first)


def main() -> None:
    if sys.argv[1:] == ["--check"]:
        with tempfile.TemporaryDirectory() as copy:
            return plant(shutil.copytree(ROOT / "src", Path(copy) / "src"))
    program = build()
    if findings(program, {})[0] > 0:
        sys.exit("seeds fail with no bug planted")
    missed = 0
    for number, bug in enumerate(BUGS):
        count, example = findings(program, {"PLANTED": str(number)})
        print(f"{bug.name}: found by {count} seeds\n    {example[:160]}", flush=True)
        missed += count == 0
    sys.exit(f"{missed} not found" if missed else 0)


if __name__ == "__main__":
    main()
