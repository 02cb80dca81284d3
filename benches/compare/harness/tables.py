"""Results as Markdown tables, padded so that they read well in a terminal too."""

from collections.abc import Container, Iterator
from statistics import median

from .plan import (
    COLLECTIVES,
    CONTENDERS,
    FROM_PYTHON,
    PEERS,
    STEPS,
    VARIANTS,
    Cell,
    size_label,
)
from .results import (
    Results,
    Times,
    extra_microseconds,
    fastest_peer,
    left_early,
    ratio,
    ratios,
)
from .targets import (
    BARE_LOOP_MULTIPLE,
    HANDLE_ALLOWANCES,
    JOIN_MULTIPLES,
    NUMPY_MULTIPLE,
    TORCH_SHARES,
    target_share,
)

# A row maps headings to entries. A column with no entries is left out.
Row = dict[str, str]
Table = tuple[str, list[Row]]

MET, MISSED = "met", "**missed**"


def report(results: Results) -> str:
    return markdown(results, list(_tables(results)))


def summary(results: Results, titles: Container[str]) -> str:
    """Only the tables with these titles, and none of our targets."""

    def measured(row: Row) -> Row:
        return {
            h: it for h, it in row.items() if not h.startswith(("Target", "Within"))
        }

    tables = [it for it in _tables(results) if it[0] in titles]
    return markdown(
        results, [(title, [*map(measured, rows)]) for title, rows in tables]
    )


def markdown(results: Results, tables: list[Table]) -> str:
    body = "\n\n".join(table(*it) for it in tables)
    return "\n\n".join([results.conditions, body, " ".join(_notes(results, body))])


def _tables(results: Results) -> Iterator[Table]:
    for collective, title in COLLECTIVES.items():
        for layout, cells in results.by_layout(collective).items():
            if any(name not in FROM_PYTHON for it in cells.values() for name in it):
                yield f"{title}, {layout}", [_peer_row(*it) for it in cells.items()]
    for layout, cells in results.by_layout("all_reduce").items():
        if any(name in times for times in cells.values() for name in VARIANTS):
            rows = [_variant_row(*it) for it in cells.items()]
            yield f"Handles and settings, {layout}", rows
    yield from _python_tables(results)


def _python_tables(results: Results) -> Iterator[Table]:
    for layout, cells in results.by_layout("all_reduce").items():
        rows = [
            {"Size": size_label(cell.size)}
            | _python_row(times, TORCH_SHARES.get(layout))
            | _beside_numpy(cell, times)
            for cell, times in cells.items()
            if any(name in times for name in FROM_PYTHON)
        ]
        if rows:
            yield f"All-reduce from Python, {layout}", rows
    steps = sorted(
        (cell for cell in results.cells if cell.collective in STEPS), key=Cell.place
    )
    if steps:
        rows = [
            {"Ranks": str(cell.layout), "Work": STEPS[cell.collective]}
            | _python_row(results.cells[cell], None)
            for cell in steps
        ]
        yield "ResNet-18 under `DistributedDataParallel`", rows


def _python_row(times: Times, target: float | None) -> Row:
    row = {title: time_of(times, name) for name, title in FROM_PYTHON.items()}
    if "torch_allhands" in times and "torch_gloo" in times:
        row |= comparison(times, "torch_allhands", "torch_gloo", target)
    return row


def _beside_numpy(cell: Cell, times: Times) -> Row:
    if not ("numpy" in times and "torch_allhands" in times):
        return {}
    multiple = ratio(times, "torch_allhands", "numpy")
    row = {"Over NumPy": f"{multiple:.2f}"}
    if cell.size == 8:
        row[f"Within {NUMPY_MULTIPLE}"] = MET if multiple <= NUMPY_MULTIPLE else MISSED
    return row


def _notes(results: Results, body: str) -> Iterator[str]:
    rounds = sorted({max(map(len, times.values())) for times in results.cells.values()})
    yield f"Times are microseconds a call. Rounds: {' or '.join(map(str, rounds))}."
    met, missed = body.count(f" {MET} "), body.count(MISSED)
    if met or missed:
        yield f"Targets met: {met} of {met + missed}."
    if "†" in body:
        yield "† Far behind another peer and slow to time, so timed in the first rounds only."


def _peer_row(cell: Cell, times: Times) -> Row:
    row = {"Size": size_label(cell.size)}
    row |= {
        CONTENDERS[name]: time_of(times, name) for name in ("allhands", *PEERS, "bare")
    }
    if peer := fastest_peer(times):
        target = target_share(cell)
        row |= comparison(times, "allhands", peer, target)
        if "bare" in times:
            multiple = ratio(times, "allhands", "bare")
            row["Over bare"] = f"{multiple:.2f}"
            is_missed = (
                MISSED in row.get("Target", "") and cell.collective == "all_reduce"
            )
            if target and is_missed and ratio(times, "bare", peer) > target:
                is_met = multiple <= BARE_LOOP_MULTIPLE
                row["Target"] = (
                    f"{BARE_LOOP_MULTIPLE} x bare {MET if is_met else MISSED}"
                )
    return row


def comparison(times: Times, subject: str, peer: str, target: float | None) -> Row:
    share, each_round = ratio(times, subject, peer), ratios(times, subject, peer)
    row = {
        "Ratio": f"{share:.2f}",
        "Range": f"{min(each_round):.2f} to {max(each_round):.2f}",
    }
    if target:
        row["Target"] = f"{target:g} {MET if share <= target else MISSED}"
    return row


def _variant_row(cell: Cell, times: Times) -> Row:
    row = {"Size": size_label(cell.size), "Blocking": time_of(times, "allhands")}
    for name, title in VARIANTS.items():
        row[title] = time_of(times, name)
        if name not in times or "allhands" not in times:
            continue
        share = ratio(times, name, "allhands")
        row[title] += f" ({share:.2f})"
        if allowance := HANDLE_ALLOWANCES.get(name):
            met = allowance.covers(extra_microseconds(times, name, "allhands"), share)
            row[f"Within {allowance}"] = MET if met else MISSED
        if name == "join" and (multiple := JOIN_MULTIPLES.get(cell)):
            row[f"Within {multiple} times"] = MET if share <= multiple else MISSED
    return row


def time_of(times: Times, contender: str) -> str:
    if contender not in times:
        return ""
    mark = "†" if left_early(times, contender) else ""
    return three_digits(median(times[contender])) + mark


def three_digits(number: float) -> str:
    rounded = float(f"{number:.3g}")
    return f"{rounded:,.0f}" if rounded >= 100 else f"{rounded:#.3g}"


def table(title: str, rows: list[Row]) -> str:
    headings = [h for h in max(rows, key=len) if any(row.get(h) for row in rows)]
    lines = [
        headings,
        *([row.get(heading, "") for heading in headings] for row in rows),
    ]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    lines.insert(1, ["-" * (width - 1) + ":" for width in widths])
    padded = (" | ".join(map(str.rjust, line, widths)) for line in lines)
    return f"### {title}\n\n" + "\n".join(f"| {line} |" for line in padded)
