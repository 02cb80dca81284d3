"""An SVG heat map of our time over the fastest peer's, with a panel for each case."""

import math
from collections.abc import Iterator
from statistics import median

from ..plan import size_label
from ..svg import document, text
from ..tables import three_digits
from .cases import Case
from .plan import CALLS, CONTENDERS, SIZED_CALLS, SIZES

CELL_WIDTH, CELL_HEIGHT = 40, 32
PANEL_WIDTH, PANEL_GAP = CELL_WIDTH * len(SIZES), 10
MARGIN, LEFT, TOP = 12, 140, 118
KEY_WIDTH = 680
CENTRED = 'text-anchor="middle"'

# Blue and orange, which colour-blind readers can tell apart, and pale enough for black text.
AHEAD, LEVEL, BEHIND = (86, 170, 225), (244, 244, 244), (240, 130, 60)
# A ratio this many times from 1 has the full colour.
FULL_COLOUR_FACTOR = 3


def heat_map(cases: list[Case]) -> str:
    title = "allhands' time divided by the fastest peer's"
    key = (
        "Blue is faster and orange is slower: 0.50 means twice as fast. "
        "The small figures are allhands' microseconds."
    )
    elements = [
        text(MARGIN, 26, title, 'font-size="16" font-weight="bold"'),
        text(MARGIN, 46, key),
    ]
    for row, call in enumerate(CALLS.values()):
        y = TOP + (row + 0.5) * CELL_HEIGHT + 4
        elements.append(text(LEFT - 8, y, call, 'text-anchor="end" font-size="11"'))
    for index, case in enumerate(cases):
        left = LEFT + index * (PANEL_WIDTH + PANEL_GAP)
        elements += [f'<g transform="translate({left} {TOP})">', *_panel(case), "</g>"]
    width = max(KEY_WIDTH, LEFT + len(cases) * (PANEL_WIDTH + PANEL_GAP))
    return document(width, TOP + len(CALLS) * CELL_HEIGHT + MARGIN, elements)


def _panel(case: Case) -> Iterator[str]:
    peers = " and ".join(CONTENDERS[peer] for peer in case.language.peers)
    middle, sizes = PANEL_WIDTH / 2, list(SIZES.values())
    yield text(middle, -40, str(case), f'{CENTRED} font-size="11" font-weight="bold"')
    yield text(middle, -25, f"beside {peers}", f'{CENTRED} font-size="11"')
    for column, size in enumerate(sizes):
        x = (column + 0.5) * CELL_WIDTH
        yield text(x, -6, size_label(size), f'{CENTRED} font-size="10"')
    for cell, times in case.cells.items():
        y, share = list(CALLS).index(cell.collective) * CELL_HEIGHT, case.share(cell)
        left, width = 0, PANEL_WIDTH
        if cell.collective in SIZED_CALLS:
            left, width = sizes.index(cell.size) * CELL_WIDTH, CELL_WIDTH
        box = f'x="{left}" y="{y}" width="{width}" height="{CELL_HEIGHT}"'
        yield f'<rect {box} fill="{_colour(share)}" stroke="white"/>'
        x, time = left + width / 2, three_digits(median(times[case.language.ours]))
        label = f"{share:.2f}" if share < 10 else f"{share:.0f}"
        yield text(x, y + 15, label, f'{CENTRED} font-size="11" font-weight="bold"')
        yield text(x, y + 27, time, f'{CENTRED} font-size="9"')


def _colour(share: float) -> str:
    strength = min(1, abs(math.log(share, FULL_COLOUR_FACTOR)))
    ends = zip(LEVEL, AHEAD if share < 1 else BEHIND, strict=True)
    return "#" + bytes(round(a + (b - a) * strength) for a, b in ends).hex()
