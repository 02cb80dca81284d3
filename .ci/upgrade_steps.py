"""`upgrade_steps.py REPORT CHANGELOG` accepts the breaks in a report of cargo-semver-checks.

It accepts a break if the unreleased upgrade steps name the broken item in backquotes.
"""

import re
import sys
from pathlib import Path

report, changelog = (Path(name).read_text() for name in sys.argv[1:])
print(report)
steps = re.search(
    r"^## Unreleased\s+### Upgrading\n(.*?)^#", changelog, re.DOTALL | re.MULTILINE
)
quoted = " ".join(re.findall(r"`(.+?)`", steps[1] if steps else ""))
lists = re.findall(r"^Failed in:\n((?:  .+\n?)+)", report, re.MULTILINE)
breaks = "".join(lists).splitlines()
if not breaks:
    sys.exit("cargo-semver-checks has failed without naming a break")


def item(line: str) -> str:
    """The last part of the first path, as in `variant Op::Sum`, or else the name after the item's kind."""
    described = re.split(r",| in ", line)[0]
    path = re.search(r"\w+(?:[:.]+\w+)+", described)
    return re.split(r"[:.]+", path[0] if path else described.split()[:2][-1])[-1]


missing = {item(line) for line in breaks} - set(re.findall(r"\w+", quoted))
if missing:
    sys.exit(f"CHANGELOG.md gives no upgrade step for {', '.join(sorted(missing))}")
