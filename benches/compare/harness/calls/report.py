"""The tables that a run prints, and the summary that it writes into docs/performance.md."""

from statistics import median

from ..plan import Cell, size_label
from ..publish import rewrite
from ..results import Results
from ..tables import (
    MET,
    MISSED,
    Row,
    Table,
    comparison,
    markdown,
    three_digits,
    time_of,
)
from .cases import Case, cases_of
from .heat_map import heat_map
from .plan import CALLS, CONTENDERS, MESSAGE_RATE, OBJECT
from .targets import MEAN_SHARES, target_share


def report(results: Results) -> str:
    cases = cases_of(results)
    tables = [(str(it), [_cell_row(it, cell) for cell in it.cells]) for it in cases]
    tables += _overview(cases, with_targets=True)
    return markdown(results, tables)


def publish(results: Results) -> None:
    cases = cases_of(results)
    caption = "allhands' time divided by the fastest peer's, for each call and size"
    text = markdown(results, _overview(cases, with_targets=False))
    command = "benches/compare/run calls"
    rewrite("performance.md", command, heat_map(cases), caption, text)


def _overview(cases: list[Case], with_targets: bool) -> list[Table]:
    means = [_mean_row(case, with_targets) for case in cases if case.sized_cells]
    rates = [
        {"Case": str(case)}
        | {CONTENDERS[name]: three_digits(1 / median(it)) for name, it in times.items()}
        for case in cases
        for cell, times in case.cells.items()
        if cell.collective == MESSAGE_RATE
    ]
    tables = [
        ("All calls and sizes together", means),
        ("Millions of 8-byte messages a second, for each pair of ranks", rates),
    ]
    return [(title, rows) for title, rows in tables if rows]


def _cell_row(case: Case, cell: Cell) -> Row:
    times, size = case.cells[cell], size_label(cell.size)
    row = {
        "Call": CALLS[cell.collective],
        "Size": "" if cell.collective == OBJECT else size,
    }
    row |= {CONTENDERS[name]: time_of(times, name) for name in times}
    target = target_share(case, cell)
    return row | comparison(times, case.language.ours, case.peer(cell), target)


def _mean_row(case: Case, with_targets: bool) -> Row:
    shares = [case.share(cell) for cell in case.sized_cells]
    row = {
        "Case": str(case),
        "Cells ahead": f"{sum(share < 1 for share in shares)} of {len(shares)}",
        "Worst ratio": f"{max(shares):.2f}",
        "Mean ratio": f"{case.mean_share():.2f}",
    }
    if "openmpi" in case.language.peers:
        mean, target = case.mean_share("openmpi"), MEAN_SHARES[case.layout.transport]
        row["Mean over Open MPI"] = f"{mean:.2f}"
        # The mean of only some cells says nothing about a target for all of them.
        if with_targets and case.is_complete:
            row["Target"] = f"{target:g} {MET if mean <= target else MISSED}"
    return row
