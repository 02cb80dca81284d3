"""Turns arrays, and the frames of pandas, Polars and Arrow, into what the sketch reads.

A frame can only exist if its library has been imported. So we look its types up in `sys.modules`, and
never import the library ourselves.
"""

import datetime
import importlib
import sys
from collections.abc import Sequence
from typing import Any, Protocol, TypeAlias

import numpy as np
from numpy.typing import NDArray

from ._errors import InvalidInputError

Floats: TypeAlias = NDArray[np.floating[Any]]
# Each row's index into the labels, which is negative for a missing value, and the labels.
Text: TypeAlias = tuple[NDArray[np.int32], list[str]]
# The ticks, the ticks in a second, the nulls, and whether these are durations.
Times: TypeAlias = tuple[NDArray[np.int64], int, NDArray[np.bool_], bool]
Column: TypeAlias = Floats | Text | Times
Frame: TypeAlias = list[tuple[str | None, Column]]

_TICKS_PER_SECOND = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}
_DENSE: Any = ["C_CONTIGUOUS", "ALIGNED", "ENSUREARRAY"]
# What pandas' `infer_dtype` calls a column of Python objects that are all numbers.
_NUMBERS = {"empty", "boolean", "integer", "floating", "mixed-integer-float", "decimal"}


class ArrowStream(Protocol):
    def __arrow_c_stream__(self, requested_schema: Any = None) -> Any: ...


def names(labels: Sequence[Any]) -> list[str] | None:
    """The names for a frame's labels. The labels 0, 1, 2 and so on are positions, not names."""
    is_numbered = all(isinstance(it, int | np.integer) for it in labels)
    if is_numbered and sorted(labels) == list(range(len(labels))):
        return None
    return list(map(str, labels))


def table(given: Any) -> Floats | Frame:
    """The columns of a frame, or else a two-dimensional array."""
    labelled: list[tuple[Any, Any]]
    if _is(given, "pandas", "DataFrame"):
        labelled = list(given.items())
    elif _is(given, "polars", "DataFrame"):
        labelled = list(zip(given.columns, given.get_columns()))
    elif _is(given, "pyarrow", "Table") or _is(given, "pyarrow", "RecordBatch"):
        labelled = list(zip(given.schema.names, given.columns))
    elif isinstance(given, np.ndarray) and given.dtype.names and given.ndim == 1:
        labelled = [(name, given[name]) for name in given.dtype.names]
    elif hasattr(given, "__arrow_c_stream__") and not hasattr(given, "dtype"):
        # This is another library's frame, since only a single column has a dtype. It is converted
        # through Arrow, because NumPy would drop its names.
        return table(importlib.import_module("pyarrow").table(given))
    else:
        return floats("rows", given, axes=2)
    is_named = names([label for label, _ in labelled]) is not None
    if not is_named:
        labelled.sort(key=lambda it: it[0])
    return [
        (str(label) if is_named else None, _column(f"column {label!r} of rows", values))
        for label, values in labelled
    ]


def weights(name: str, given: Any) -> NDArray[np.float32]:
    values = _from_library(name, given)
    if isinstance(values, tuple):
        raise InvalidInputError(f"{name} must be real numbers, not text")
    return floats(name, values, axes=1).astype(np.float32, copy=False)


def floats(name: str, given: Any, axes: int) -> Floats:
    """Converts to a dense array. Values of float32 stay float32, and all others become float64."""
    array = np.asanyarray(given)
    if not np.can_cast(array.dtype, np.float32, "same_kind") or array.ndim != axes:
        raise InvalidInputError(
            f"{name} must be real numbers in {axes} dimensions, "
            f"not {array.dtype} of shape {array.shape}"
        )
    dtype = np.float32 if array.dtype.type is np.float32 else np.float64
    if isinstance(array, np.ma.MaskedArray):
        array = np.ma.filled(array.astype(dtype), np.nan)
    return np.require(array, dtype, _DENSE)


def as_number(value: Any, kind: str) -> float:
    """Converts a value for comparison with a column of this kind. Times and durations become seconds."""
    if hasattr(value, "asm8"):  # A time or a duration of pandas.
        value = value.asm8
    elif isinstance(value, datetime.datetime) and value.tzinfo:
        value = value.astimezone(datetime.UTC).replace(tzinfo=None)
    if isinstance(value, datetime.date):
        value = np.datetime64(value)
    elif isinstance(value, datetime.timedelta):
        value = np.timedelta64(value)
    if not isinstance(value, np.datetime64 | np.timedelta64):
        return float(value)
    (ticks,), per_second, (is_null,), is_duration = _times(np.array([value]))
    if kind != ("Duration" if is_duration else "Time"):
        raise InvalidInputError(
            f"a {kind.lower()} column cannot be compared with {value!r}"
        )
    # The sketch rounds in the same way, so that a time is not less than itself.
    whole, part = divmod(abs(int(ticks)), per_second)
    return np.nan if is_null else float(np.copysign(whole + part / per_second, ticks))


def from_seconds(seconds: Floats, is_duration: bool) -> NDArray[Any]:
    """Converts seconds to times or durations. The unit is the microsecond, since float64 holds
    today's times no more precisely than that."""
    part, whole = np.modf(seconds)
    durations = whole.astype("m8[s]") + np.round(part * 1e6).astype("m8[us]")
    return np.asarray(durations if is_duration else np.datetime64(0, "us") + durations)


def _is(given: object, library: str, name: str) -> bool:
    return isinstance(given, getattr(sys.modules.get(library), name, ()))


def _column(name: str, given: Any) -> Column:
    values = _from_library(name, given)
    if isinstance(values, tuple):
        return np.require(values[0], np.int32, _DENSE), values[1]
    if values.ndim == 1 and values.dtype.kind in "mM":
        return _times(values)
    if values.ndim == 1 and values.dtype.kind == "U":
        labels, indices = np.unique(np.asarray(values), return_inverse=True)
        indices[np.ma.getmaskarray(values)] = -1
        return indices.astype(np.int32), labels.tolist()
    return floats(name, values, axes=1)


def _times(values: NDArray[Any]) -> Times:
    kind, (unit, count) = values.dtype.kind, np.datetime_data(values.dtype)
    if unit not in _TICKS_PER_SECOND or count != 1:
        unit = "s" if unit in ("Y", "M", "W", "D", "h", "m") else "ns"
    times = np.require(values, f"{kind}8[{unit}]", _DENSE)
    nulls = np.isnat(times) | np.ma.getmaskarray(values)
    return times.view(np.int64), _TICKS_PER_SECOND[unit], nulls, kind == "m"


def _from_library(name: str, given: Any) -> Any:
    """Converts a column to `Text`, or else to a NumPy array in which NaN and NaT stand for the nulls."""
    pandas = sys.modules.get("pandas")
    if pandas and isinstance(
        given, pandas.Series | pandas.api.extensions.ExtensionArray
    ):
        return _from_pandas(name, pandas.Series(given, copy=False))
    if _is(given, "polars", "Series"):
        return _from_polars(name, given)
    if _is(given, "pyarrow", "Array") or _is(given, "pyarrow", "ChunkedArray"):
        return _from_arrow(name, given)
    return np.asanyarray(given)


def _refusal(name: str, dtype: object) -> InvalidInputError:
    return InvalidInputError(f"{name} must be real numbers, text or times, not {dtype}")


def _from_pandas(name: str, series: Any) -> Any:
    pandas, dtype = sys.modules["pandas"], series.dtype
    if isinstance(dtype, pandas.CategoricalDtype):
        codes, categories = series.cat.codes.to_numpy(), dtype.categories
        if not isinstance(categories, pandas.IntervalIndex):
            values = _from_pandas(name, pandas.Series(categories))
            if not isinstance(values, tuple):
                return pandas.api.extensions.take(values, codes, allow_fill=True)
        return codes, list(map(str, categories))
    if hasattr(dtype, "pyarrow_dtype"):
        return _from_arrow(name, sys.modules["pyarrow"].array(series))
    if isinstance(dtype, pandas.PeriodDtype):
        return series.dt.to_timestamp().to_numpy()
    if dtype.kind in "mM":
        without_zone = series.dt.tz_convert(None) if hasattr(dtype, "tz") else series
        return without_zone.to_numpy()
    if dtype.kind in "biuf":
        is_narrow = dtype.type is np.float32
        return series.to_numpy(np.float32 if is_narrow else np.float64, na_value=np.nan)

    # Any other series holds Python objects, so its type must be inferred from its values.
    found = pandas.api.types.infer_dtype(series.dropna())
    if found == "string":
        codes, labels = pandas.factorize(series)
        return codes, list(labels)
    if found in ("date", "datetime", "datetime64"):
        return _from_pandas(name, pandas.to_datetime(series, utc=True))
    if found == "timedelta":
        return pandas.to_timedelta(series).to_numpy()
    if found in _NUMBERS:
        return series.astype(object).mask(series.isna(), np.nan).to_numpy(np.float64)
    raise _refusal(name, f"{found} values of dtype {dtype}")


def _from_polars(name: str, series: Any) -> Any:
    polars, dtype = sys.modules["polars"], series.dtype
    if dtype in (polars.String, polars.Categorical, polars.Enum):
        text = series.cast(polars.String)
        labels = text.drop_nulls().unique()
        indices = text.cast(polars.Enum(labels)).to_physical().cast(polars.Int32)
        return indices.fill_null(-1).to_numpy(), labels.to_list()
    if dtype == polars.Time:
        return series.cast(polars.Duration("ns")).to_numpy()
    if dtype.is_temporal() or dtype == polars.Float32:
        return series.to_numpy()
    if dtype.is_numeric() or dtype in (polars.Boolean, polars.Null):
        return series.cast(polars.Float64).to_numpy()
    raise _refusal(name, dtype)


def _from_arrow(name: str, array: Any) -> Any:
    arrow, dtype = sys.modules["pyarrow"], array.type
    types = arrow.types
    if isinstance(array, arrow.ChunkedArray):
        array = array.combine_chunks()
    if types.is_dictionary(dtype):
        indices = array.indices.cast(arrow.int64()).fill_null(-1).to_numpy()
        values = _from_arrow(name, array.dictionary)
        # The index -1 takes the missing value that is put at the end.
        if isinstance(values, tuple):
            return np.append(values[0], -1)[indices], values[1]
        return np.append(values, np.array(None, values.dtype))[indices]
    if dtype in ("string", "large_string", "string_view"):
        text = array.cast(arrow.large_string()).dictionary_encode()
        return text.indices.fill_null(-1).to_numpy(), text.dictionary.to_pylist()
    if types.is_time(dtype):
        array = array.cast(arrow.time64("ns")).view(arrow.duration("ns"))
    elif types.is_decimal(dtype):
        # Converting through a string gives the nearest float, which a direct cast may miss.
        array = array.cast(arrow.string()).cast(arrow.float64())
    elif types.is_integer(dtype) or types.is_boolean(dtype) or types.is_null(dtype):
        array = array.cast(arrow.float64(), safe=False)
    elif types.is_interval(dtype) or not (
        types.is_floating(dtype) or types.is_temporal(dtype)
    ):
        raise _refusal(name, dtype)
    return array.to_numpy(zero_copy_only=False)
