"""Finds what a run has left out: collectives of the library, and thresholds of docs/testing.md."""

import re
from pathlib import Path

from reference import COLLECTIVES
from ways import SUB_GROUPS

ROOT = Path(__file__).resolve().parents[2]
# They belong to taking in new ranks, which the simulator tests.
NOT_DRAWN = {"newcomers", "admit"}


def collectives_not_drawn() -> set[str]:
    source = (ROOT / "src/protocol/collective.rs").read_text()
    variants = source.split("enum Kind {")[1].split("}")[0]
    names = re.findall(r"^ +(\w+),$", variants, re.MULTILINE)
    calls = {re.sub(r"\B([A-Z])", r"_\1", name).lower() for name in names}
    return calls - {*COLLECTIVES, *SUB_GROUPS, *NOT_DRAWN}


def listed() -> set[str]:
    """The thresholds in the two tables of the page, by the names that the library logs."""
    page = (ROOT / "docs/testing.md").read_text()
    thresholds, algorithms = page.split("| Logged as |")[1].split("| Collective |")
    names = set(re.findall(r"^\| `(.+?)`", thresholds, re.MULTILINE))
    for row in algorithms.split("\n\n")[0].splitlines()[2:]:
        call, *choices = re.findall(r"`(.+?)`", row)
        names |= {f"{call} by {choice}" for choice in choices}
    return names


def logged(log: str) -> set[str]:
    return set(re.findall(r"crossed `(.+?)`", log))


def unlisted(crossed: set[str]) -> set[str]:
    """The page leaves out the collectives that have only one algorithm."""
    names = listed()
    with_choice = {name.split(" by ")[0] for name in names}
    return {
        name
        for name in crossed - names
        if " by " not in name or name.split(" by ")[0] in with_choice
    }
