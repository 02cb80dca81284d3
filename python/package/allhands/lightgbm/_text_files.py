"""Finds the bins of the pooled rows when each rank has its rows in a file.

Only LightGBM knows how its parameters pick the label, the weight and the features from a line. So
every rank writes the pooled sample to a temporary file in the same format, and the bins that
LightGBM finds for that file are replayed for the real file, as in `_bins`.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from itertools import chain, islice, zip_longest
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from . import _bins, _parameters
from ._group import Group, recording
from ._parameters import Settings
from ._private import Dataset, Params, basic

_BINARY_START = b"______LightGBM_Binary_File_Token______"
_SPARSE = "LibSVM"


def count_rows(group: Group, given: Params) -> int:
    """A binary file counts as one row, since it is not sampled and cannot be empty."""
    path, settings = Path(given["data"]), Settings(given["params"])
    is_binary = has_bins(path)
    group.agree({"whether a data set's file is binary": is_binary})
    return 1 if is_binary else sum(1 for _ in _lines(path, settings.is_on("header")))


def find_bins(
    group: Group, original: Callable[..., Any], given: Params, counts: list[int]
) -> tuple[Dataset, list[bytes]]:
    """Returns the data set of the pooled sample, and the all-gathers that gave it its bins."""
    path, settings = Path(given["data"]), Settings(given["params"])
    if has_bins(path):
        return None, []
    if settings.get("parser_config_file"):
        group.refuse("`parser_config_file` cannot be used. Load the rows into an array")
    has_header, form = settings.is_on("header"), None
    if counts[group.comm.rank]:
        form = {
            "the files' header": list(islice(_lines(path, False), has_header)),
            "the files' separator": _separator(next(_lines(path, has_header))),
        }
    header, separator = group.agree(form).values()

    chosen, size = _bins.choose_sample(group.comm.rank, counts, given["params"])
    wanted = set(chosen.tolist())
    ours = (it for row, it in enumerate(_lines(path, has_header)) if row in wanted)
    columns: dict[int, list[str]] = defaultdict(list)
    for theirs in group.comm.all_gather_value(_split(ours, separator)):
        for column, cells in theirs.items():
            columns[column] += cells
    # LightGBM drops a column that has too few rows to fill a leaf. It takes the sample for the whole
    # table, so the least size of a leaf is scaled down to the sample.
    leaf = int(settings.number("min_data_in_leaf", 20)) * size // sum(counts)
    params = _parameters.replace(given["params"], {"min_data_in_leaf": leaf})
    with TemporaryDirectory() as folder, recording() as bins:
        pooled = Path(folder, "sample")
        lines = chain(header, _join(columns, separator, size))
        pooled.write_text("".join(f"{it}\n" for it in lines), "latin-1")
        fields = ["label", "weight", "group", "position", "init_score", "predictor"]
        changes = dict.fromkeys(fields) | {"data": pooled, "params": params}
        sample = original(basic.Dataset(pooled), **given | changes)
    return sample, bins


def has_bins(path: Path) -> bool:
    """Whether LightGBM will load a binary file. It prefers `<path>.bin` to a text file at `path`."""
    return _is_binary(path) or _is_binary(Path(f"{path}.bin"))


def _is_binary(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(len(_BINARY_START)) == _BINARY_START


def _lines(path: Path, skip_header: bool) -> Iterator[str]:
    # This encoding gives back every byte as it was.
    with path.open(encoding="latin-1") as file:
        lines = filter(None, (line.rstrip("\n") for line in file))
        yield from islice(lines, skip_header, None)


def _separator(line: str) -> str:
    if ":" in line:
        return _SPARSE
    return "\t" if "\t" in line else "," if "," in line else _SPARSE


def _split(lines: Iterator[str], separator: str) -> dict[int, list[str]]:
    """The cells of each column, sorted so that the other ranks cannot rebuild a row."""
    columns = defaultdict(list)
    for line in lines:
        if separator == _SPARSE:
            for column, cell in re.findall(r"(\d+):(\S+)", line):
                columns[int(column)].append(cell)
        else:
            for column, cell in enumerate(line.split(separator)):
                columns[column].append(cell)
    return {column: sorted(cells) for column, cells in columns.items()}


def _join(columns: dict[int, list[str]], separator: str, size: int) -> Iterator[str]:
    if separator != _SPARSE:
        return map(separator.join, zip_longest(*columns.values(), fillvalue=""))
    lines = [["0"] for _ in range(size)]
    for column in sorted(columns):
        for line, cell in zip(lines, columns[column], strict=False):
            line.append(f"{column}:{cell}")
    return map(" ".join, lines)
