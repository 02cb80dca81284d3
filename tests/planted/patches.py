"""Puts bugs into the source, each behind a switch that the variable PLANTED sets."""

import sys
from pathlib import Path
from typing import NamedTuple


class Patch(NamedTuple):
    # Under src.
    file: str
    # An expression, and what the bug puts in its place.
    right: str
    wrong: str
    # The text just before the expression, if that occurs more than once.
    after: str = ""


def plant(source: Path, bugs: list[list[Patch]]) -> None:
    """A bug is switched on by its index in `bugs`."""
    numbers: dict[Patch, list[int]] = {}
    for number, patches in enumerate(bugs):
        for patch in patches:
            numbers.setdefault(patch, []).append(number)
    for (name, right, wrong, after), active in numbers.items():
        text = (source / name).read_text()
        if text.count(after + right) != 1:
            sys.exit(f"src/{name} no longer has `{after + right}` exactly once")
        switch = f"(if crate::is_planted(&{active}) {{ {wrong} }} else {{ {right} }})"
        (source / name).write_text(text.replace(after + right, after + switch))
    lib = source / "lib.rs"
    lib.write_text(
        f"#![allow(warnings)]\n{lib.read_text()}"
        "fn is_planted(numbers: &[usize]) -> bool {"
        '  std::env::var("PLANTED").is_ok_and(|it| numbers.contains(&it.parse().unwrap()))'
        "}"
    )
