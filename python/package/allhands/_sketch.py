"""Weighted quantiles of a table that is spread over ranks, and bins made from them."""

import datetime
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Literal, Protocol, TypeAlias, overload, runtime_checkable

import numpy as np
from numpy.typing import ArrayLike, NDArray

from . import _frames, _native
from ._communicator import Communicator
from ._errors import InvalidInputError
from ._frames import Floats

Split: TypeAlias = Literal["rows", "columns", "vertical"]
Rows: TypeAlias = ArrayLike | _frames.ArrowStream


@runtime_checkable
class _Sparse(Protocol):
    """One of SciPy's sparse matrices or arrays."""

    def tocsr(self) -> Any: ...


class _Names:
    """Finds a column by its name."""

    def __init__(self, names: Sequence[str] | None) -> None:
        self.names = None if names is None else tuple(names)
        self._places: dict[str, list[int]] = {}
        for place, name in enumerate(names or ()):
            self._places.setdefault(name, []).append(place)

    def index(self, column: int | str) -> int:
        if not isinstance(column, str):
            return column
        places = self._places.get(column, [])
        if len(places) == 1:
            return places[0]
        if places:
            raise InvalidInputError(f"several columns are named {column!r}")
        cause = ", since the columns have no names" if self.names is None else ""
        raise InvalidInputError(f"there is no column {column!r}{cause}")


class Cuts:
    """The bin boundaries of a table. `cuts[c]` holds the cuts of column c, strictly ascending.

    A numeric column's cuts are the exclusive upper bounds of its bins. A categorical column's cuts
    are its codes, from 0 to the largest seen. Times are in seconds since 1970 in UTC. If the
    columns have names, `c` may be a name.

    The arrays are float32 if that type holds every value of the table, and otherwise float64.
    """

    def __init__(self, cuts: _native.Cuts) -> None:
        self._cuts = cuts
        self._pointers = np.array(cuts.pointers(), np.int64)
        dtype = np.float64 if cuts.is_wide() else np.float32
        self._values: Floats = cuts.values().astype(dtype)
        self._min_values: Floats = cuts.min_values().astype(dtype)
        self._names = _Names(cuts.names())
        for array in self._pointers, self._values, self._min_values:
            array.flags.writeable = False

    @property
    def values(self) -> Floats:
        """The cuts of all columns, one column after another, as XGBoost lays them out."""
        return self._values

    @property
    def pointers(self) -> NDArray[np.int64]:
        """Where each column's cuts start in `values`, and where the last column's cuts end."""
        return self._pointers

    @property
    def min_values(self) -> Floats:
        """For each column, a bound below its first bin; 0 if it is categorical."""
        return self._min_values

    @property
    def names(self) -> tuple[str, ...] | None:
        """The names of the columns, if they have names."""
        return self._names.names

    def categories(self, column: int | str) -> list[str] | None:
        """The sorted categories of a column of text. A category's code is its index here."""
        return self._cuts.categories(range(len(self))[self._names.index(column)])

    def bin(self, rows: Rows) -> NDArray[np.int32]:
        """The bin of each value, within its column; -1 for NaN or an unknown category.

        A frame's columns are matched by name. The result has the cuts' order of columns.
        """
        return self._cuts.bin(_frames.table(rows))

    def gather(self, comm: Communicator) -> "Cuts":
        """The cuts of all ranks' columns, after a sketch that was split by columns."""
        return Cuts(self._cuts.gather(comm._handle))

    def to_json(self) -> str:
        """The stored form, which has a version, and which the Rust crate reads too."""
        return self._cuts.to_json()

    @staticmethod
    def from_json(text: str) -> "Cuts":
        """Reads and checks what `to_json` wrote, or `allhands sketch --json` printed."""
        return Cuts(_native.Cuts.from_json(text))

    def __len__(self) -> int:
        return len(self._min_values)

    def __getitem__(self, column: int | str) -> Floats:
        index = self._names.index(column)
        return self._values[self._pointers[:-1][index] : self._pointers[1:][index]]

    def __eq__(self, other: object) -> bool:
        """Names and categories are compared only where both sides have them."""
        if not isinstance(other, Cuts) or self._cuts.kinds() != other._cuts.kinds():
            return False
        labels: list[tuple[object, object]] = [(self.names, other.names)]
        labels += [
            (self.categories(it), other.categories(it)) for it in range(len(self))
        ]
        return (
            np.array_equal(self._pointers, other._pointers)
            and np.array_equal(self._values, other._values)
            and np.array_equal(self._min_values, other._min_values)
            and all(None in pair or pair[0] == pair[1] for pair in labels)
        )

    def __reduce__(self) -> tuple[Callable[[str], "Cuts"], tuple[str]]:
        return Cuts.from_json, (self.to_json(),)

    def __repr__(self) -> str:
        return f"<allhands.Cuts: {len(self)} columns, {len(self._values)} bins>"


# Pickles store the module of this function, so it gets the public module's name, which will not change.
Cuts.from_json.__module__ = "allhands"


class Quantiles:
    """The distribution of each column, which is given by its number or its name.

    An answer is within 1/16 of a bin's weight, and within 1/16 of the weight between it and
    the nearer end. It is `None` if the column is categorical, or if no column has that
    number. Quantiles can be pickled.

    In a federated group the answers are coarser, and a column with too few rows has no
    quantiles, mean or deviation.
    """

    __module__ = "allhands"

    def __init__(self, quantiles: _native.Quantiles) -> None:
        self._quantiles, self._names = quantiles, _Names(quantiles.names())

    @property
    def names(self) -> tuple[str, ...] | None:
        """The names of the columns, if they have names."""
        return self._names.names

    def count(self, column: int | str) -> int | None:
        """The number of rows that have a value, whatever their weight or the column's kind.

        In a federated group, a category with too few rows counts as missing.
        """
        index, kind = self._find(column)
        return None if kind is None else self._quantiles.count(index)

    def missing(self, column: int | str) -> int | None:
        """The number of rows that have no value."""
        index, kind = self._find(column)
        return None if kind is None else self._quantiles.missing(index)

    def mean(self, column: int | str) -> float | Any:
        """The weighted mean, in the same type as a quantile; `None` if there is none."""
        index, kind = self._find(column)
        mean = None if kind is None else self._quantiles.mean(index)
        if mean is None or kind not in ("Time", "Duration"):
            return mean
        return _frames.from_seconds(np.array(mean), is_duration=kind == "Duration")[()]

    def deviation(self, column: int | str) -> float | Any:
        """The weighted standard deviation, as `numpy.std` gives it with `ddof=0`.

        For a column of times or durations it is a `numpy.timedelta64`.
        """
        index, kind = self._find(column)
        deviation = None if kind is None else self._quantiles.deviation(index)
        if deviation is None or kind not in ("Time", "Duration"):
            return deviation
        return _frames.from_seconds(np.array(deviation), is_duration=True)[()]

    @overload
    def quantile(self, column: int | str, fraction: float) -> float | Any: ...
    @overload
    def quantile(
        self, column: int | str, fraction: Sequence[float] | NDArray[Any]
    ) -> NDArray[Any]: ...
    def quantile(self, column: int | str, fraction: Any) -> Any:
        """The value below which `fraction` of the weight lies; `None` if there is none.

        A list or an array of fractions gives an array of that shape, with NaN for `None`.
        A column of times gives `numpy.datetime64`, and one of durations `numpy.timedelta64`.
        """
        index, kind = self._find(column)
        found = [
            None if kind is None else self._quantiles.quantile(index, it)
            for it in np.ravel(fraction).tolist()
        ]
        values = np.array(found, np.float64).reshape(np.shape(fraction))
        if kind in ("Time", "Duration"):
            values = _frames.from_seconds(values, is_duration=kind == "Duration")
            if values.ndim == 0 and found[0] is not None:
                return values[()]
        return values if values.ndim else found[0]

    def weight_below(
        self,
        column: int | str,
        value: float
        | datetime.date
        | datetime.timedelta
        | np.datetime64
        | np.timedelta64,
    ) -> float | None:
        """The weight of the column's values that are less than `value`."""
        index, kind = self._find(column)
        if kind is None:
            return None
        return self._quantiles.weight_below(index, _frames.as_number(value, kind))

    def cuts(self) -> Cuts:
        """The bin boundaries of every column."""
        return Cuts(self._quantiles.cuts())

    def _find(self, column: int | str) -> tuple[int, str | None]:
        """The column's number, and its kind if there is such a column."""
        index = self._names.index(column)
        return index, self._quantiles.kind(index) if index >= 0 else None

    def __getstate__(self) -> bytes:
        return self._quantiles.to_bytes()

    def __setstate__(self, state: bytes) -> None:
        self._quantiles = _native.Quantiles.from_bytes(state)
        self._names = _Names(self._quantiles.names())


class Sketch:
    """One rank's running summary of its part of a table.

    `columns` is the number of columns, or their names. With a number, the first frame that is
    pushed gives the names. `bins` is from 2 to 65,536.

    The columns listed as `categorical` hold whole numbers from 0 to 2**24 - 1, and each of
    these numbers gets a bin. A frame's columns of text are categorical without being listed.

    By default a sketch uses a thread for each core. It can be pickled, and can take more rows
    after it is unpickled.
    """

    __module__ = "allhands"

    def __init__(
        self,
        columns: int | Iterable[str],
        bins: int = 256,
        *,
        categorical: Iterable[int | str] = (),
        threads: int | None = None,
    ) -> None:
        if isinstance(columns, str) or isinstance(categorical, str):
            raise InvalidInputError("names of columns must come in a list")
        names = None
        if isinstance(columns, Iterable):
            given = list(columns)
            columns, names = len(given), _frames.names(given)
        if min(columns, bins, threads or 0) < 0:
            raise InvalidInputError("columns, bins and threads cannot be negative")
        is_categorical = [False] * columns
        for column in map(_Names(names).index, categorical):
            if isinstance(column, bool | np.bool_) or column not in range(columns):
                raise InvalidInputError(
                    f"there is no column {column!r} to be categorical"
                )
            is_categorical[column] = True
        self._sketch = _native.Sketch(is_categorical, names, bins, threads)
        self._columns = columns

    def push(
        self,
        rows: Rows | _Sparse,
        *,
        weights: ArrayLike | None = None,
        hessians: ArrayLike | None = None,
    ) -> None:
        """Adds a two-dimensional array, a SciPy sparse matrix, or a pandas, Polars or Arrow frame.

        A frame's columns are matched by name, and may hold numbers, text and times. NaN and
        nulls are missing, and so is an entry that a sparse matrix leaves out. A row counts with
        its weight times its hessian. An array is copied unless it is C-contiguous float32 or
        float64.

        A bad value does not raise here, where only this rank would hear of it. It becomes
        the `fault`, which `cuts` raises on every rank.
        """
        self._sketch.push(
            self._to_csr(rows) if isinstance(rows, _Sparse) else _frames.table(rows),
            None if weights is None else _frames.weights("weights", weights),
            None if hessians is None else _frames.weights("hessians", hessians),
        )

    @property
    def fault(self) -> str | None:
        """What was wrong with the values, so that a rank can stop reading early."""
        return self._sketch.fault()

    def cuts(self, comm: Communicator | None = None, split: Split = "rows") -> Cuts:
        """The bin boundaries. It is a collective, after which the sketch can take more rows.

        If rows are split, every rank gets the same cuts, of the whole table. Otherwise each rank
        gets the cuts of its own columns. Without `comm`, the cuts come from this sketch alone.

        Columns with names are matched by name, and come in the order of the lowest rank that
        has names.

        In a federated group the parties exchange only masked sums, and each bin and each listed
        category has at least `federated_min_rows` rows.
        """
        return self.quantiles(comm, split).cuts()

    def quantiles(
        self, comm: Communicator | None = None, split: Split = "rows"
    ) -> Quantiles:
        """As `cuts`, but keeps the summaries, which can answer for any quantile."""
        if comm is None:
            return Quantiles(self._sketch.local_quantiles(split))
        return Quantiles(self._sketch.quantiles(comm._handle, split))

    def __getstate__(self) -> tuple[bytes, int]:
        return self._sketch.to_bytes(), self._columns

    def __setstate__(self, state: tuple[bytes, int]) -> None:
        self._sketch, self._columns = _native.Sketch.from_bytes(state[0]), state[1]

    def _to_csr(
        self, rows: _Sparse
    ) -> tuple[NDArray[np.uintp], NDArray[np.uint32], Floats]:
        matrix = rows.tocsr()
        if matrix.shape[1:] != (self._columns,):
            raise InvalidInputError(
                f"the matrix has shape {matrix.shape}, but the sketch {self._columns} columns"
            )
        # To SciPy, entries in the same place are one value: their sum.
        if not matrix.has_canonical_format:
            matrix = matrix.copy()
            matrix.sum_duplicates()
        values = _frames.floats("rows", matrix.data, axes=1)
        return matrix.indptr.astype(np.uintp), matrix.indices.astype(np.uint32), values
