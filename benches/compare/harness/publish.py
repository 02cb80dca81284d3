"""Puts results into a page of the manual, and leaves its prose alone."""

from . import HarnessError
from .chart import chart
from .install import REPOSITORY
from .results import Results
from .tables import summary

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
    caption = "Each peer's all-reduce time as a multiple of allhands'"
    text = summary(results, TITLES)
    rewrite("all-reduce.md", "benches/compare/run", chart(results), caption, text)


def rewrite(name: str, command: str, picture: str, caption: str, text: str) -> None:
    """Replaces the part of a page that is marked as `command`'s, and the page's picture."""
    page = REPOSITORY / "docs" / name
    begin, end = f"<!-- begin: {command} -->", f"<!-- end: {command} -->"
    before, _, rest = page.read_text(encoding="utf-8").partition(begin)
    _, found, after = rest.partition(end)
    if not found:
        raise HarnessError(f"{page} needs the lines {begin} and {end}")
    image = page.with_suffix(".svg")
    image.write_text(picture, encoding="utf-8")
    parts = [before + begin, f"![{caption}]({image.name})", text, end + after]
    page.write_text("\n\n".join(parts), encoding="utf-8")
