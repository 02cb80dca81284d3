"""The raw times of a run, their JSON form, and the ratios drawn from them."""

import json
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from statistics import median
from typing import Self

from .plan import PEERS, Cell, Layout

# For each contender in a cell, the microseconds a call took in each round.
Times = dict[str, list[float]]


@dataclass
class Results:
    # The machine, the versions and any settings, as a sentence.
    conditions: str
    cells: dict[Cell, Times] = field(default_factory=dict)

    def save(self, path: Path) -> None:
        cells = [
            {
                "transport": cell.layout.transport,
                "ranks": cell.layout.ranks,
                "collective": cell.collective,
                "bytes": cell.size,
                "microseconds": times,
            }
            for cell, times in self.cells.items()
        ]
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps({"conditions": self.conditions, "cells": cells}))

    @classmethod
    def load(cls, paths: list[Path]) -> Self:
        """Where files share a cell, the last one's stands."""
        runs = [json.loads(path.read_text()) for path in paths]
        results = cls(" ".join(dict.fromkeys(run["conditions"] for run in runs)))
        for run in runs:
            for saved in run["cells"]:
                layout = Layout(saved["transport"], saved["ranks"])
                cell = Cell(layout, saved["collective"], saved["bytes"])
                results.cells[cell] = saved["microseconds"]
        return results

    def by_layout(self, collective: str) -> dict[Layout, dict[Cell, Times]]:
        layouts: dict[Layout, dict[Cell, Times]] = {}
        for cell in sorted(self.cells, key=Cell.place):
            if cell.collective == collective:
                layouts.setdefault(cell.layout, {})[cell] = self.cells[cell]
        return layouts


def ratios(times: Times, subject: str, baseline: str) -> list[float]:
    """One a round: the machine's speed drifts, so only neighbouring samples compare."""
    return [a / b for a, b in zip(times[subject], times[baseline], strict=False)]


def ratio(times: Times, subject: str, baseline: str) -> float:
    return median(ratios(times, subject, baseline))


def extra_microseconds(times: Times, subject: str, baseline: str) -> float:
    return median(a - b for a, b in zip(times[subject], times[baseline], strict=True))


def left_early(times: Times, contender: str) -> bool:
    return len(times[contender]) < max(map(len, times.values()))


def fastest_peer(
    times: Times, ours: str = "allhands", peers: Iterable[str] = PEERS
) -> str | None:
    """The peer beside which allhands looks worst, if both sides ran."""
    if ours not in times:
        return None
    finishers = [it for it in peers if it in times and not left_early(times, it)]
    return max(finishers, key=lambda peer: ratio(times, ours, peer), default=None)
