"""Puts results into docs/performance.md, and leaves its prose alone."""

from . import HarnessError
from .chart import chart
from .install import REPOSITORY
from .results import Results
from .tables import summary

PAGE = REPOSITORY / "docs/performance.md"
CHART = PAGE.with_suffix(".svg")
BEGIN, END = "<!-- begin: benches/compare/run -->", "<!-- end: benches/compare/run -->"
TITLES = {
    "All-reduce, 2 ranks, shared memory",
    "All-reduce, 4 ranks, shared memory",
    "All-reduce, 2 ranks, TCP",
    "All-reduce, 4 ranks, TCP",
    "All-reduce, 4 ranks, two hosts, 1 Gbit/s",
    "Handles and settings, 2 ranks, shared memory",
    "All-reduce from Python, 2 ranks, shared memory",
    "ResNet-18 under `DistributedDataParallel`",
}


def publish(results: Results) -> None:
    before, _, rest = PAGE.read_text(encoding="utf-8").partition(BEGIN)
    _, found, after = rest.partition(END)
    if not found:
        raise HarnessError(f"{PAGE} needs the lines {BEGIN} and {END}")
    CHART.write_text(chart(results), encoding="utf-8")
    image = f"![Each peer's all-reduce time as a multiple of allhands']({CHART.name})"
    parts = [before + BEGIN, image, summary(results, TITLES), END + after]
    PAGE.write_text("\n\n".join(parts), encoding="utf-8")
