"""Weighted quantiles of a table that is spread over ranks, and bins made from them."""

import sys
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Literal, Protocol, TypeAlias, overload, runtime_checkable

import numpy as np
from numpy.typing import ArrayLike, NDArray

from . import _native
from ._communicator import Communicator
from ._errors import InvalidInputError

Split: TypeAlias = Literal["rows", "columns", "vertical"]
Floats: TypeAlias = NDArray[np.float32]


@runtime_checkable
class _Sparse(Protocol):
    """One of SciPy's sparse matrices or arrays."""

    def tocsr(self) -> Any: ...


class Cuts:
    """The bin boundaries of a table. `cuts[c]` is column c's, strictly ascending.

    A numeric column's are the exclusive upper bounds of its bins. A categorical column's
    are its codes, from 0 to the largest seen.
    """

    def __init__(self, cuts: _native.Cuts) -> None:
        self._cuts = cuts
        self._pointers = np.array(cuts.pointers(), np.int64)
        self._values, self._min_values = cuts.values(), cuts.min_values()
        for array in self._pointers, self._values, self._min_values:
            array.flags.writeable = False

    @property
    def values(self) -> Floats:
        """The cuts of all columns, one column after another, as XGBoost lays them out."""
        return self._values

    @property
    def pointers(self) -> NDArray[np.int64]:
        """Where each column's cuts start in `values`, and where the last one's end."""
        return self._pointers

    @property
    def min_values(self) -> Floats:
        """For each column, a bound below its first bin; 0 if it is categorical."""
        return self._min_values

    def bin(self, rows: ArrayLike) -> NDArray[np.int32]:
        """The bin of each value, within its column; -1 for NaN or an unknown category."""
        return self._cuts.bin(_floats("rows", rows, axes=2))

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

    def __getitem__(self, column: int) -> Floats:
        return self._values[self._pointers[:-1][column] : self._pointers[1:][column]]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Cuts) and self._cuts == other._cuts

    def __reduce__(self) -> tuple[Callable[[str], "Cuts"], tuple[str]]:
        return Cuts.from_json, (self.to_json(),)

    def __repr__(self) -> str:
        return f"<allhands.Cuts: {len(self)} columns, {len(self._values)} bins>"


# Stored pickles have this name, which will not change.
Cuts.from_json.__module__ = "allhands"


class Quantiles:
    """The distribution of each column, to within 1/16 of a bin's weight.

    An answer is `None` if there is no such numeric column. It can be pickled.
    """

    __module__ = "allhands"

    def __init__(self, quantiles: _native.Quantiles) -> None:
        self._quantiles = quantiles

    @overload
    def quantile(self, column: int, fraction: float) -> float | None: ...
    @overload
    def quantile(
        self, column: int, fraction: Sequence[float] | NDArray[Any]
    ) -> Floats: ...
    def quantile(self, column: int, fraction: Any) -> float | Floats | None:
        """The value below which `fraction` of the weight lies; `None` if there is none.

        A list or an array of fractions gives an array of that shape, with NaN for `None`.
        """
        if np.ndim(fraction) == 0:
            return self._quantiles.quantile(column, fraction) if column >= 0 else None
        values = [self.quantile(column, it) for it in np.ravel(fraction).tolist()]
        return np.array(values, np.float32).reshape(np.shape(fraction))

    def weight_below(self, column: int, value: float) -> float | None:
        """The weight of the column's values that are less than `value`."""
        return self._quantiles.weight_below(column, value) if column >= 0 else None

    def cuts(self) -> Cuts:
        """The bin boundaries of every column."""
        return Cuts(self._quantiles.cuts())

    def __getstate__(self) -> bytes:
        return self._quantiles.to_bytes()

    def __setstate__(self, state: bytes) -> None:
        self._quantiles = _native.Quantiles.from_bytes(state)


class Sketch:
    """One rank's running summary of its part of a table.

    `bins` is from 2 to 65,536. The columns listed as `categorical` hold whole numbers from 0
    to 2**24 - 1, and each of those gets a bin. By default it uses a thread for each core.
    It can be pickled, and then goes on where it was.
    """

    __module__ = "allhands"

    def __init__(
        self,
        columns: int,
        bins: int = 256,
        *,
        categorical: Iterable[int] = (),
        threads: int | None = None,
    ) -> None:
        if min(columns, bins, threads or 0) < 0:
            raise InvalidInputError("columns, bins and threads cannot be negative")
        is_categorical = [False] * columns
        for column in categorical:
            if isinstance(column, bool | np.bool_) or column not in range(columns):
                raise InvalidInputError(
                    f"there is no column {column!r} to be categorical"
                )
            is_categorical[column] = True
        self._sketch = _native.Sketch(is_categorical, bins, threads)
        self._columns = columns

    def push(
        self,
        rows: ArrayLike | _Sparse,
        *,
        weights: ArrayLike | None = None,
        hessians: ArrayLike | None = None,
    ) -> None:
        """Adds a two-dimensional array, a pandas frame of numbers or a SciPy sparse matrix.

        NaN and `pandas.NA` are missing, and so is an entry that a sparse matrix leaves out. A row
        counts with its weight times its hessian. All but C-contiguous float32 is copied to that.

        A bad value does not raise here, where only this rank would hear of it. It becomes
        the `fault`, which `cuts` raises on every rank.
        """
        self._sketch.push(
            self._compressed(rows)
            if isinstance(rows, _Sparse)
            else _floats("rows", rows, axes=2),
            None if weights is None else _floats("weights", weights, axes=1),
            None if hessians is None else _floats("hessians", hessians, axes=1),
        )

    @property
    def fault(self) -> str | None:
        """What was wrong with the values, so that a rank can stop reading early."""
        return self._sketch.fault()

    def cuts(self, comm: Communicator | None = None, split: Split = "rows") -> Cuts:
        """The bin boundaries. It is a collective, after which the sketch can take more rows.

        If rows are split, every rank gets the same cuts, of the whole table. Otherwise each
        gets those of its own columns. Without `comm`, they are those of this sketch alone.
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

    def _compressed(
        self, rows: _Sparse
    ) -> tuple[NDArray[np.uintp], NDArray[np.uint32], Floats]:
        matrix = rows.tocsr()
        if matrix.shape[1:] != (self._columns,):
            problem = (
                f"has shape {matrix.shape}, but the sketch {self._columns} columns"
            )
            raise InvalidInputError(f"the matrix {problem}")
        # To SciPy, entries in the same place are one value: their sum.
        if not matrix.has_canonical_format:
            matrix = matrix.copy()
            matrix.sum_duplicates()
        values = _floats("rows", matrix.data, axes=1)
        return matrix.indptr.astype(np.uintp), matrix.indices.astype(np.uint32), values


def _from_pandas(name: str, given: Any) -> Any:
    """NumPy would make objects of nullable columns, and of booleans beside numbers."""
    pandas = sys.modules.get("pandas")
    if pandas and isinstance(given, pandas.DataFrame):
        parts = [
            (f"column {it!r} of {name}", kind) for it, kind in given.dtypes.items()
        ]
    elif pandas and isinstance(
        given, pandas.Series | pandas.api.extensions.ExtensionArray
    ):
        parts = [(name, given.dtype)]
    else:
        return given
    for part, dtype in parts:
        is_category = isinstance(dtype, pandas.CategoricalDtype)
        if (dtype.categories.dtype if is_category else dtype).kind not in "biuf":
            raise InvalidInputError(f"{part} must be real numbers, not {dtype}")
    return given.to_numpy(np.float32, na_value=np.nan)


def _floats(name: str, given: ArrayLike, axes: int) -> Floats:
    array = np.asanyarray(_from_pandas(name, given))
    if not np.can_cast(array.dtype, np.float32, "same_kind") or array.ndim != axes:
        raise InvalidInputError(
            f"{name} must be real numbers in {axes} dimensions, "
            f"not {array.dtype} of shape {array.shape}"
        )
    if isinstance(array, np.ma.MaskedArray):
        array = np.ma.filled(array.astype(np.float32), np.nan)
    return np.require(array, np.float32, ["C_CONTIGUOUS", "ALIGNED", "ENSUREARRAY"])
