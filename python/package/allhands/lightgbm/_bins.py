"""Finds the bins that one process would find for the rows of all ranks.

LightGBM gives each rank a block of the columns, has it find their bins from a sample of its own
rows, and all-gathers the bins. Here each rank gets the pooled sample of its block instead, and
the all-gathers are recorded. The real data set is then built while they are replayed. Unlike a
data set with a `reference`, a data set that is built in this way can still bundle its sparse columns.
"""

import ctypes
from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._communicator import Communicator
from . import _parameters
from ._group import recording
from ._private import Dataset, Params, basic


def choose_sample(rank: int, counts: list[int], params: Params) -> tuple[Any, int]:
    """This rank's rows in LightGBM's sample of the pooled rows, and the size of that sample."""
    text, total = basic._param_dict_to_str(params), sum(counts)
    rows = np.empty(basic._get_sample_count(total, text), np.int32)
    basic._safe_call(
        basic._LIB.LGBM_SampleIndices(
            ctypes.c_int32(total),
            basic._c_str(text),
            ctypes.c_void_p(rows.ctypes.data),
            ctypes.byref(ctypes.c_int32()),
        )
    )
    ours = np.sort(rows) - sum(counts[:rank])
    return ours[(ours >= 0) & (ours < counts[rank])], len(rows)


def record_bins(
    comm: Communicator,
    columns: Iterable[NDArray[Any]],
    sample_size: int,
    total_rows: int,
    params: Params,
) -> list[bytes]:
    """Has LightGBM find the bins of the pooled sample, and returns the all-gathers that it recorded.

    `columns` has the values of each column in this rank's part of the sample.
    """
    values = _exchange_columns(comm, columns)
    with recording() as results:
        from_sample(values, sample_size, total_rows, params)
    return results


def from_sample(
    values: list[NDArray[np.float64]], sample_size: int, total_rows: int, params: Params
) -> Dataset:
    """A data set that has only bins. `values` has each column of the sample, without its zeros."""
    lengths = np.array(list(map(len, values)), np.int32)
    # The row indices below are made up. Only bundling would read them, so it is turned off.
    params = _parameters.replace(params, {"enable_bundle": False})
    rows = np.arange(sample_size, dtype=np.int32)
    pointers = ctypes.c_void_p * len(values)
    handle = ctypes.c_void_p()
    basic._safe_call(
        basic._LIB.LGBM_DatasetCreateFromSampledColumn(
            pointers(*(it.ctypes.data for it in values)),
            pointers(*[rows.ctypes.data] * len(values)),
            ctypes.c_int32(len(values)),
            ctypes.c_void_p(lengths.ctypes.data),
            ctypes.c_int32(sample_size),
            ctypes.c_int32(1),
            ctypes.c_int64(total_rows),
            basic._c_str(basic._param_dict_to_str(params)),
            ctypes.byref(handle),
        )
    )
    dataset = basic.Dataset(None)
    dataset._handle = handle
    return dataset


def _exchange_columns(
    comm: Communicator, columns: Iterable[NDArray[Any]]
) -> list[NDArray[np.float64]]:
    """Returns all ranks' values for the columns of this rank's block, and none for the others."""
    # LightGBM wants no zeros. Sorting each column keeps the receiver from rebuilding rows.
    ours = [np.sort(it[~(np.abs(it) <= basic.ZERO_THRESHOLD)]) for it in columns]
    width, size = len(ours), comm.world_size
    block = -(-width // size)
    lengths = np.zeros((size, block), np.int64)
    lengths.flat[:width] = list(map(len, ours))
    joined = np.concatenate(ours, dtype=np.float64)
    received = comm.all_to_all_v(joined, lengths.sum(axis=1).tolist())
    ends = comm.all_to_all(lengths).cumsum(axis=1)
    by_rank = [np.split(it, at[:-1]) for it, at in zip(received, ends, strict=True)]
    values = [np.empty(0)] * (size * block)
    start = comm.rank * block
    values[start : start + block] = map(np.concatenate, zip(*by_rank, strict=True))
    return values[:width]
