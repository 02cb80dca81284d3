#!/usr/bin/env python3
"""Plants bugs in the logic of the service example, and expects `Explore` to find and shrink each.

The replay in each report is then compiled, and must fail in the same way."""

import json
import os
import re
import subprocess
import sys
import tempfile
import textwrap
from pathlib import Path

from checks import ROOT
from patches import Patch, plant

MAX_SEEDS = 1000
MAX_FAULTS = 2
LOGIC = "examples/service/replica.rs"
CRATES = {"actix", "allhands", "futures", "serde", "tokio", "tracing"}

ASK = "self.ask_all(deadline).await.unwrap_or_else(|error| vec![Err(error)])"
BUGS = {
    "After a failure, /fleet asks again and adds the second answers to the first": Patch(
        "replica.rs",
        ASK,
        f"let mut answers = {ASK};"
        f"if answers.iter().any(Result::is_err) {{ answers.extend({ASK}) }} answers",
    ),
    "The time that /fleet has waited for the join does not count towards its timeout": Patch(
        "replica.rs", "deadline - Instant::now()", "FLEET_TIMEOUT"
    ),
    "A replica gives up if it cannot join within 10 seconds": Patch(
        "replica.rs",
        "Group::join(config)",
        "Group::join(config.join_timeout(Duration::from_secs(10)))",
    ),
}


def libraries() -> list[str]:
    """The options that give rustc the libraries of `cargo test`, so that none is built again."""
    command = ["cargo", "test", "--no-run", "--test=sim", "--message-format=json"]
    lines = subprocess.check_output(command, cwd=ROOT, text=True).splitlines()
    options = []
    for message in map(json.loads, lines):
        for file in map(Path, message.get("filenames", [])):
            name = message["target"]["name"]
            if name in CRATES and file.suffix == ".rlib":
                options += [f"--extern={name}={file}", f"-Ldependency={file.parent}"]
    return options


def build(folder: Path, options: list[str]) -> None:
    command = ["rustc", "--edition=2024", "--test", "lib.rs", "-o", "tests", *options]
    subprocess.run(command, cwd=folder, check=True)


def failure(folder: Path, test: str, bug: int | None) -> str | None:
    """The output of a test, if it fails."""
    variables = {
        **os.environ,
        "SERVICE_SEEDS": f"0..{MAX_SEEDS}",
        "TMPDIR": str(folder),
    }
    if bug is not None:
        variables["PLANTED"] = str(bug)
    result = subprocess.run(
        [folder / "tests", test],
        env=variables,
        capture_output=True,
        text=True,
        check=False,
    )
    return result.stdout if result.returncode else None


def part(pattern: str, report: str) -> str:
    if found := re.search(pattern, report, re.DOTALL):
        return found[1]
    sys.exit(f"nothing matches {pattern!r} in this report:\n{report}")


def copy_with_bugs(folder: Path) -> None:
    tests = (ROOT / "tests/sim/service.rs").read_text()
    (folder / "lib.rs").write_text(tests.replace(f"../../{LOGIC}", "replica.rs"))
    (folder / "replica.rs").write_text((ROOT / LOGIC).read_text())
    plant(folder, [[patch] for patch in BUGS.values()])


def check(folder: Path) -> None:
    copy_with_bugs(folder)
    build(folder, options := libraries())

    reports = []
    for bug, name in enumerate(BUGS):
        report = failure(folder, "that_run_the_coordinator", bug) or sys.exit(
            f"NOT FOUND: {name}"
        )
        story = part(r"\n(Seed \d+ failed.*)\nIts timeline", report)
        print(f"{name}:\n{textwrap.indent(story, '    ')}", flush=True)
        replay = part(r"put this in a test:\n(.*)\nIts timeline", report)
        if replay.count(".fault(") > MAX_FAULTS:
            sys.exit(f"more than {MAX_FAULTS} faults are left:\n{report}")
        with (folder / "lib.rs").open("a") as source:
            source.write(f"\n#[test] fn replay_{bug}() {{{replay}}}")
        reports.append(report)

    build(folder, options)
    for bug, report in enumerate(reports):
        symptom = part(r"\n  The [^\n]*:\n    (.*?)\n", report)
        replayed = failure(folder, f"replay_{bug}", bug)
        if symptom not in (replayed or ""):
            sys.exit(f"the replay of this report:\n{report}\ngives:\n{replayed}")
        if output := failure(folder, f"replay_{bug}", None):
            sys.exit(f"a replay fails without its bug:\n{output}")
    print("Each replay fails in the same way, and passes without its bug.")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        check(Path(temporary))
