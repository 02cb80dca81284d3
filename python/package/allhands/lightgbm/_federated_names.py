"""Finds the categories and classes of a federated group without showing the rare ones.

The sketch returns a name only if the parties together have `federated_min_rows` rows of it, and does not
say which parties have them. A name goes into the sketch as JSON, so that it comes back with its type.
"""

import json
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .._communicator import Communicator
from .._errors import MismatchError, UnsupportedError
from .._sketch import Sketch

_TYPES = [{"text"}, {"boolean"}, {"number"}]


class Column(NamedTuple):
    """One party's rows. Each row has an index into `names`, or -1 if its value is missing."""

    codes: NDArray[Any]
    names: list[Any]

    @staticmethod
    def of(values: Any) -> "Column":
        names, codes = np.unique(np.ravel(values), return_inverse=True)
        return Column(codes, names.tolist())

    def counts(self) -> dict[Any, int]:
        counts = np.bincount(self.codes[self.codes >= 0], minlength=len(self.names))
        return dict(zip(self.names, counts.tolist(), strict=True))


def count_common(
    comm: Communicator, columns: Mapping[str, Column]
) -> list[dict[Any, int]]:
    """For each column, the names that are not rare, in sorted order, with their pooled numbers of rows.

    The keys of `columns` describe the columns in errors.
    """
    if not columns:
        return []
    _require_one_type(comm, columns)
    sketch = Sketch(len(columns), threads=1)
    # `push` takes coded text only from the frames of pandas, Polars and Arrow, which may not be installed.
    frame: Any = [
        (None, (it.codes.astype(np.int32), list(map(_encode, it.names))))
        for it in columns.values()
    ]
    sketch._sketch.push(frame, None, None)
    cuts = sketch.cuts(comm)
    common = [
        sorted(map(json.loads, cuts.categories(it) or []), key=_sort_key)
        for it in range(len(columns))
    ]
    local = zip(map(Column.counts, columns.values()), common, strict=True)
    counts = [ours.get(name, 0) for ours, names in local for name in names]
    pooled = iter(comm.all_reduce(np.array(counts, np.int64)).tolist())
    return [{name: next(pooled) for name in names} for names in common]


def count_classes(comm: Communicator, labels: Any) -> dict[Any, int]:
    """The pooled number of rows in each class."""
    column = Column.of(labels)
    [counts] = count_common(comm, {"the class labels": column})
    if sum(counts.values()) < comm.all_reduce(np.array([len(column.codes)]))[0]:
        raise UnsupportedError(
            "LightGBM in a group: a class has fewer than `federated_min_rows` rows on all "
            "parties together, so its label may not leave its party. Merge the rare classes, "
            "or leave out their rows"
        )
    return counts


def pool_categories(
    comm: Communicator, frame: Any, kinds: dict[str, bool]
) -> list[list[Any]]:
    """The categories of each column of `kinds`, without the rare ones. A party without rows has no frame."""
    ours = [Column(np.empty(0, int), [])] * len(kinds)
    if frame is not None:
        series = (it for _, it in frame.items() if it.dtype.name == "category")
        ours = [
            Column(it.cat.codes.to_numpy(), it.cat.categories.tolist()) for it in series
        ]
    titles = [f"the categories of the column {it!r}" for it in kinds]
    pooled = count_common(comm, dict(zip(titles, ours, strict=True)))
    return [
        _order(comm, title, column, counts) if is_ordered else list(counts)
        for title, is_ordered, column, counts in zip(
            titles, kinds.values(), ours, pooled, strict=True
        )
    ]


def _order(
    comm: Communicator, title: str, column: Column, pooled: dict[Any, int]
) -> list[Any]:
    """An order of the common categories that agrees with every party's own order."""
    names, counts = list(pooled), column.counts()
    ours = {it: at for at, it in enumerate(it for it in column.names if it in pooled)}
    # If the parties have the same `CategoricalDtype`, a name's mean place over its rows is its place.
    sums = np.array([ours.get(it, 0) * counts.get(it, 0) for it in names], np.int64)
    places = comm.all_reduce(sums) / list(pooled.values())
    orders = [[names[it] for it in places.argsort(kind="stable")], names]
    misfits = [[it for it in order if it in ours] != list(ours) for order in orders]
    for order, count in zip(orders, comm.all_reduce(np.array(misfits, np.int64))):
        if not count:
            return order
    raise MismatchError(
        f"LightGBM in a group: {title} have no common order. Give the column the same "
        "`CategoricalDtype` on every party",
        range(comm.world_size),
    )


def _require_one_type(comm: Communicator, columns: Mapping[str, Column]) -> None:
    """If one party has read "7" and another 7, one category would become two."""
    rows = np.zeros((len(columns), len(_TYPES) + 1), np.int64)
    for by_type, column in zip(rows, columns.values(), strict=True):
        types = set(map(_type, column.names))
        place = _TYPES.index(types) if types in _TYPES else -1
        by_type[place] = np.count_nonzero(column.codes >= 0)
    for title, by_type in zip(columns, comm.all_reduce(rows), strict=True):
        if np.count_nonzero(by_type) > 1:
            raise MismatchError(
                f"LightGBM in a group: {title} have another type on some parties, such as "
                "text in the place of numbers. Give them the same type on every party",
                range(comm.world_size),
            )


def _type(name: Any) -> str:
    if isinstance(name, str):
        return "text"
    return "boolean" if isinstance(name, bool | np.bool_) else "number"


def _encode(name: Any) -> str:
    name = name.item() if isinstance(name, np.generic) else name
    # pandas reads whole numbers as floats on a party that has a missing value among them.
    is_whole = isinstance(name, float) and name.is_integer()
    return json.dumps(int(name) if is_whole else name, ensure_ascii=False)


def _sort_key(name: Any) -> tuple[bool, Any]:
    return isinstance(name, str), name
