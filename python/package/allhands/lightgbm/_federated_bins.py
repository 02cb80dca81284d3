"""Finds the bins of a federated group from the sketch's cuts and from sums of counts.

LightGBM finds bins only from a sample of values. So every party makes up the same sample, which has a
value at each end of each bin, and builds its data set with that sample as its `reference`. The sample
holds no value of a real row, and LightGBM exchanges nothing for a data set that has a reference.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .._communicator import Communicator
from .._errors import InvalidInputError
from .._sketch import Sketch
from . import _bins, _federated_names, _parameters, _tables
from ._federated_names import Column
from ._group import apart
from ._parameters import Settings
from ._private import Dataset, Params, basic

# The most values that are copied for the sketch at once.
_CHUNK = 1 << 20
# LightGBM adds a bin for missing values, and cuts the bin that holds zero into three.
_ADDED_BINS = 3


class _Bins(NamedTuple):
    """One column's bins. Each has a value for its lower end, one for its upper end, and its pooled rows."""

    lows: NDArray[np.float64]
    highs: NDArray[np.float64]
    counts: NDArray[np.int64]


def make_reference(
    comm: Communicator, matrix: Any, total_rows: int, params: Params
) -> Dataset:
    """A data set that has only the bins. `matrix` has all of this party's rows."""
    settings, width = Settings(params), matrix.shape[1]
    limits = settings.integers("max_bin_by_feature")
    limits = limits or [int(settings.number("max_bin", 255))] * width
    if len(limits) != width:
        raise InvalidInputError(
            f"LightGBM in a group: `max_bin_by_feature` has {len(limits)} values "
            f"for {width} columns"
        )
    categorical = set(settings.integers("categorical_feature"))
    least = max(1, int(settings.number("min_data_in_bin", 3)))
    most_bins = {
        column: max(2, min(limit - _ADDED_BINS, total_rows // least, 1 << 16))
        for column, limit in enumerate(limits)
        if column not in categorical
    }
    cuts = _find_cuts(comm, matrix, most_bins, settings)
    bins = _count_numbers(comm, matrix, cuts, total_rows)
    others = [it for it in range(width) if it in categorical]
    bins |= _count_codes(comm, matrix, others, least, total_rows)

    share = min(
        1, settings.number("bin_construct_sample_cnt", 200_000) / 2 / total_rows
    )
    values, size = _make_sample([bins[it] for it in range(width)], share)
    # With room for any number of bins, LightGBM ends a bin at the first value at which the bin has
    # `min_data_in_bin` rows. That is each upper end, since the sample has each lower end only once.
    limits = [size + 4 if it in cuts else limit for it, limit in enumerate(limits)]
    changes = {"max_bin_by_feature": limits, "min_data_in_bin": 2}
    params = _parameters.replace(params, changes)
    return apart(lambda: _bins.from_sample(values, size, total_rows, params))


def _find_cuts(
    comm: Communicator, matrix: Any, most_bins: dict[int, int], settings: Settings
) -> dict[int, NDArray[np.float64]]:
    """The ascending boundaries between the bins of these columns. Zero is always one of them."""
    if not most_bins:
        return {}
    columns, threads = list(most_bins), int(settings.number("num_threads", 0))
    sketch = Sketch(
        len(columns), max(most_bins.values()), threads=threads if threads > 0 else None
    )
    step = max(1, _CHUNK * matrix.shape[0] // max(1, matrix.size))
    for start in range(0, matrix.shape[0], step):
        # This leaves out the zeros, which have their own bin.
        rows = _tables.to_sparse(matrix[start : start + step][:, columns])
        # The sketch refuses infinities.
        largest = np.finfo(np.float32).max
        rows.data = np.clip(rows.data.astype(float), -largest, largest)
        sketch.push(rows)
    found, cuts = sketch.cuts(comm), {}
    for place, (column, most) in enumerate(most_bins.items()):
        ends = found[place].astype(float)
        if found[place].dtype == np.float32:
            # A cut may be a common value, such as 0.1 in 32 bits. The same value in 64 bits can be
            # slightly less, and must get the same prediction.
            ends = (ends + np.nextafter(found[place], np.float32(-np.inf))) / 2
        if len(ends) > most:
            ends = ends[np.arange(1, most + 1) * len(ends) // most - 1]
        inner = ends[:-1]
        cuts[column] = np.union1d(inner[abs(inner) > 2 * basic.ZERO_THRESHOLD], 0)
    return cuts


def _count_numbers(
    comm: Communicator, matrix: Any, cuts: dict[int, NDArray[np.float64]], total: int
) -> dict[int, _Bins]:
    ours = [np.empty(0, np.int64)]
    for column, values in enumerate(_tables.columns(matrix)):
        if column in cuts:
            values = values[~(np.abs(values) <= basic.ZERO_THRESHOLD)]
            # NaN sorts last, so the last count is that of the missing values.
            places = np.append(cuts[column], np.nan).searchsorted(values, "right")
            ours.append(np.bincount(places, minlength=len(cuts[column]) + 2))
    ends = np.cumsum(list(map(len, ours)))
    pooled = np.split(comm.all_reduce(np.concatenate(ours)), ends[1:])
    return {
        column: _Bins(*_ends(cuts[column]), np.append(counts, total - counts.sum()))
        for column, counts in zip(cuts, pooled, strict=False)
    }


def _ends(cuts: NDArray[np.float64]) -> tuple[Any, Any]:
    """The values for the two ends of each bin, followed by those for missing values and for zero.

    LightGBM puts a threshold one float above the middle between two bins' values, and a row at the
    threshold goes to the lower bin. These values make each threshold the last float below its cut.
    """
    above = np.nextafter(np.where(cuts == 0, np.nan, cuts), -np.inf)
    below = np.nextafter(np.nextafter(above, -np.inf), -np.inf)
    lows, highs = np.append(np.nan, above), np.append(below, np.nan)
    # A bin's end at zero or at infinity needs no value, so any value in the bin will do for it.
    lows, highs = np.fmin(lows, highs), np.fmax(lows, highs)
    signs = np.where(np.append(cuts, np.inf) <= 0, -1.0, 1.0)
    lows, highs = (np.where(np.isnan(it), signs, it) for it in (lows, highs))
    return np.append(lows, [np.nan, 0]), np.append(highs, [np.nan, 0])


def _count_codes(
    comm: Communicator, matrix: Any, columns: list[int], least: int, total: int
) -> dict[int, _Bins]:
    """A bin for each common code of the categorical columns. The rows of rare codes count as missing."""
    ours = {}
    for column in columns:
        values = _tables.to_dense(matrix[:, [column]])
        # LightGBM drops a code's fraction, and takes a negative code for a missing value.
        is_code = (values > -1) & (values < 2**31)
        ours[f"column {column}"] = Column.of(np.where(is_code, values, -1).astype(int))
    bins = {}
    for column, pooled in zip(columns, _federated_names.count_common(comm, ours)):
        kept = {code: it for code, it in pooled.items() if code >= 0 and it >= least}
        codes = np.array([*kept, np.nan])
        counts = np.array([*kept.values(), total - sum(kept.values())])
        bins[column] = _Bins(codes, codes, counts)
    return bins


def _make_sample(
    columns: list[_Bins], share: float
) -> tuple[list[NDArray[np.float64]], int]:
    """Each column's values without its zeros, and the number of rows in the sample.

    The sample has two rows for each real row in `share` of them, so a bin has rows for both its ends.
    """
    scaled = [2 * np.ceil(it.counts * share).astype(int) for it in columns]
    size, sample = int(max(map(np.sum, scaled))), []
    for bins, counts in zip(columns, scaled, strict=True):
        counts[counts.argmax()] += size - counts.sum()
        counts[bins.highs == 0] = 0
        values = np.repeat(bins.highs, counts)
        values[(counts.cumsum() - counts)[counts > 0]] = bins.lows[counts > 0]
        sample.append(values)
    return sample, size
