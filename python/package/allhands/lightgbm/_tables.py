"""Reads the kinds of table in memory that a LightGBM `Dataset` takes."""

from collections.abc import Iterator
from importlib import import_module
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ._private import basic

_sparse: Any = import_module("scipy.sparse")


def is_pandas(table: Any) -> bool:
    return isinstance(table, basic.pd_DataFrame)


def column_names(table: Any) -> list[str] | None:
    """Arrow has `column_names`, and pandas and Polars have `columns`."""
    names = getattr(table, "column_names", getattr(table, "columns", None))
    return None if names is None else list(map(str, names))


def shape(table: Any) -> tuple[int, int]:
    """The number of columns means nothing if there are no rows."""
    rows = columns = 0
    for part in table if isinstance(table, list) else [table]:
        if isinstance(part, basic.Sequence):
            size = (len(part), len(part[0])) if len(part) else (0,)
        else:
            size = np.shape(part)
        if size[:1] != (0,):
            if len(size) != 2:
                raise TypeError(f"a {type(part).__name__} of shape {size} is no table")
            rows, columns = rows + size[0], size[1]
    return rows, columns


def take(table: Any, rows: NDArray[Any], categories: list[list[Any]] | None) -> Any:
    """These rows, which ascend, as an array or a CSR matrix of the numbers that LightGBM reads."""
    if _sparse.issparse(table):
        return _sparse.csr_matrix(table)[rows]
    if not len(rows):
        return np.empty((0, shape(table)[1]))
    if is_pandas(table):
        return basic._data_from_pandas(table.iloc[rows], "auto", "auto", categories)[0]
    if isinstance(table, list):
        starts = np.cumsum([0, *map(len, table)])
        chosen = np.split(rows, np.searchsorted(rows, starts[1:-1]))
        parts = zip(table, chosen, starts, strict=False)
        return np.vstack([take(t, it - at, None) for t, it, at in parts if len(it)])
    if isinstance(table, basic.Sequence):
        return np.array([table[row] for row in rows.tolist()])
    if column_names(table) is not None:
        is_arrow = hasattr(table, "column_names")
        columns = table.take(rows).columns if is_arrow else table[rows].get_columns()
        return np.column_stack([np.asarray(it.to_numpy(), float) for it in columns])
    array = np.asarray(table)[rows]
    return array if array.dtype == np.float64 else array.astype(np.float32, copy=False)


def to_sparse(matrix: Any) -> Any:
    """A CSR copy of what `take` returns, without its zeros."""
    matrix = _sparse.csr_matrix(matrix, copy=True)
    matrix.eliminate_zeros()
    return matrix


def to_dense(matrix: Any) -> Any:
    return matrix.toarray() if _sparse.issparse(matrix) else matrix


def columns(matrix: Any) -> Iterator[NDArray[Any]]:
    """The values of each column of what `take` returns. Zeros may be left out."""
    if not _sparse.issparse(matrix):
        yield from matrix.T
        return
    matrix = matrix.tocsc()
    for start, end in pairwise(matrix.indptr):
        yield matrix.data[start:end]
