"""An SVG chart of each peer's all-reduce time as a multiple of allhands', a panel a layout."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from .plan import PEERS, Cell, Layout, size_label
from .results import Results, Times, ratio
from .svg import document, text

# The Okabe-Ito palette, which colour-blind readers can tell apart.
COLOURS = {
    "allhands": "#000000",
    "openmpi": "#0072b2",
    "intelmpi": "#56b4e9",
    "gloo": "#d55e00",
    "xgboost": "#009e73",
    "nexar": "#cc79a7",
}
HEADER_HEIGHT = 70
PANEL_WIDTH, PANEL_HEIGHT = 440, 250
PLOT_WIDTH, PLOT_HEIGHT = 360, 180
PLOT_LEFT, PLOT_TOP = 60, 30
COLUMNS = 2

# For each peer, its multiple of allhands' time at each size.
Curves = dict[str, dict[int, float]]


@dataclass(frozen=True)
class Axes:
    """Sizes evenly spaced, against powers of two."""

    sizes: list[int]
    powers: range

    def x(self, size: int) -> float:
        return PLOT_WIDTH * (self.sizes.index(size) + 0.5) / len(self.sizes)

    def y(self, multiple: float) -> float:
        share = (self.powers[-1] - math.log2(multiple)) / (len(self.powers) - 1)
        return round(PLOT_HEIGHT * share, 1)


def chart(results: Results) -> str:
    layouts = results.by_layout("all_reduce")
    width = COLUMNS * PANEL_WIDTH
    height = HEADER_HEIGHT + math.ceil(len(layouts) / COLUMNS) * PANEL_HEIGHT
    lines = list(_header())
    for index, (layout, cells) in enumerate(layouts.items()):
        row, column = divmod(index, COLUMNS)
        left = column * PANEL_WIDTH + PLOT_LEFT
        top = HEADER_HEIGHT + row * PANEL_HEIGHT + PLOT_TOP
        lines += [
            f'<g transform="translate({left} {top})">',
            *_panel(layout, cells),
            "</g>",
        ]
    return document(width, height, lines)


def _header() -> Iterator[str]:
    title = "All-reduce time as a multiple of allhands' (above 1×, allhands is faster)"
    yield text(PLOT_LEFT, 28, title, 'font-size="16" font-weight="bold"')
    for index, (name, label) in enumerate({"allhands": "allhands", **PEERS}.items()):
        left = PLOT_LEFT + index * 120
        yield _line([(left, 52), (left + 24, 52)], COLOURS[name], 2)
        yield text(left + 30, 56, label)


def _panel(layout: Layout, cells: dict[Cell, Times]) -> Iterator[str]:
    curves: Curves = {}
    for cell, times in cells.items():
        for peer in PEERS:
            if peer in times and "allhands" in times:
                curves.setdefault(peer, {})[cell.size] = ratio(times, peer, "allhands")
    powers = [math.log2(m) for curve in curves.values() for m in curve.values()]
    lowest, highest = math.floor(min([-1, *powers])), math.ceil(max([1, *powers]))
    axes = Axes([cell.size for cell in cells], range(lowest, highest + 1))

    yield text(0, -12, str(layout), 'font-size="13" font-weight="bold"')
    for power in axes.powers:
        y = axes.y(2**power)
        colour, thickness = (COLOURS["allhands"], 2) if power == 0 else ("#dddddd", 1)
        yield _line([(0, y), (PLOT_WIDTH, y)], colour, thickness)
        yield text(-6, y + 4, f"{2**power:g}×", 'text-anchor="end"')
    for size in axes.sizes:
        yield text(
            axes.x(size), PLOT_HEIGHT + 18, size_label(size), 'text-anchor="middle"'
        )
    for peer, curve in curves.items():
        points = [(axes.x(size), axes.y(multiple)) for size, multiple in curve.items()]
        yield _line(points, COLOURS[peer], 2)
        for x, y in points:
            yield f'<circle cx="{x:g}" cy="{y:g}" r="3" fill="{COLOURS[peer]}"/>'


def _line(points: list[tuple[float, float]], colour: str, thickness: int) -> str:
    path = " ".join(f"{x:g},{y:g}" for x, y in points)
    return f'<polyline points="{path}" fill="none" stroke="{colour}" stroke-width="{thickness}"/>'
