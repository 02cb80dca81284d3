"""Builds a rank's `Dataset` as one part of the data set of all ranks' rows."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary, WeakSet

import numpy as np

from .._errors import InvalidInputError
from . import _bins, _categories, _federated_bins, _parameters, _tables, _text_files
from ._group import Group, replaying
from ._parameters import Settings
from ._private import Dataset, Params

# LightGBM cannot build a data set without rows, so a rank that has no rows gets one placeholder row.
# That row has this weight, which adds nothing to any sum but passes LightGBM's checks against zero.
NEGLIGIBLE = 1e-30
_PLACEHOLDERS: WeakSet[Dataset] = WeakSet()
_WITH_FEDERATED_BINS: WeakSet[Dataset] = WeakSet()
# LightGBM lets go of a data set's table. We need it to count the rows in each leaf, and the quantile
# objectives need it in every round.
_KEPT_TABLES: WeakKeyDictionary[Dataset, Any] = WeakKeyDictionary()

_COLUMNS = "the number of columns"
_NAMES = "the names or the order of the columns"
_KINDS = "the categorical columns of their frames (`True` means ordered)"
_CATEGORICAL = "the columns in `categorical_feature`"
_GROUPS = "whether a data set has `group`"
_SCORES = "the number of values for each row in `init_score`"


class _Rows(NamedTuple):
    """How many rows a data set has."""

    ours: int
    total: int
    # This is empty in a federated group, where the parties learn only the total.
    by_rank: list[int]


def build(
    group: Group, original: Callable[..., Any], dataset: Dataset, /, **given: Any
) -> Any:
    """Replaces `Dataset._lazy_init`, which makes the native data set from the raw one."""
    table = given["data"]
    if table is None:
        return original(dataset, **given)
    keep_table(dataset)
    if given["reference"] is None:
        given["params"] = _parameters.agree(group, given["params"])
    else:
        given["reference"].construct()
    is_file = isinstance(table, str | os.PathLike)
    group.agree({"whether a data set is a file": is_file})
    if is_file and group.is_federated:
        group.refuse(
            "in federated mode a data set cannot be a file, since LightGBM finds a file's "
            "bins from its values. Load the rows into an array or a frame"
        )
    make = _build_from_file if is_file else _build_from_memory
    rows = make(group, original, dataset, given)
    # The placeholder gets the lowest label of any real row, since the objective must accept that label.
    # In a federated group that label would be one row's value, and every objective accepts 1.
    label = np.ones(1, np.float32)
    if 0 in rows.by_rank:
        label[0] = dataset.get_label().min() if rows.ours else np.inf
        group.comm.all_reduce(label, "min")
    if not rows.ours:
        _PLACEHOLDERS.add(dataset)
        dataset.set_label(label)
    return dataset


def _count_rows(group: Group, dataset: Dataset, rows: int) -> _Rows:
    # A data set that is built again must not take its placeholder for a row.
    rows = 0 if dataset in _PLACEHOLDERS else rows
    if group.is_federated:
        total, by_rank = int(group.comm.all_reduce(np.array([rows]))[0]), []
    else:
        by_rank = group.comm.all_gather_value(rows)
        total = sum(by_rank)
    if not 0 < total < 2**31:
        raise InvalidInputError(
            f"LightGBM in a group: a data set has {total} rows on all ranks together, "
            "but needs at least one, and fewer than 2**31"
        )
    return _Rows(rows, total, by_rank)


def _build_from_memory(
    group: Group, original: Callable[..., Any], dataset: Dataset, given: Params
) -> _Rows:
    height, width = _tables.shape(given["data"])
    rows = _count_rows(group, dataset, height)
    layout = group.agree(_describe(given, rows.ours, width) if rows.ours else None)
    if not rows.ours:
        given |= _placeholder(layout)
        dataset.data = given["data"]
    bins = []
    if given["reference"] is None:
        bins = _find_bins(group, dataset, given, layout, rows)
    with replaying(bins):
        original(dataset, **given)
    return rows


def _build_from_file(
    group: Group, original: Callable[..., Any], dataset: Dataset, given: Params
) -> _Rows:
    rows = _count_rows(group, dataset, _text_files.count_rows(group, given))
    sample, bins, layout = given["reference"], list[bytes](), None
    if sample is None:
        # Otherwise LightGBM would use only a share of each rank's file.
        given["params"] = _parameters.replace(given["params"], {"pre_partition": True})
        sample, bins = _text_files.find_bins(group, original, given, rows.by_rank)
    if rows.ours:
        with replaying(bins):
            original(dataset, **given)
        scores = dataset.get_field("init_score")
        layout = {
            _COLUMNS: dataset.num_feature(),
            _GROUPS: dataset.get_field("group") is not None,
            _SCORES: 0 if scores is None else scores.size // dataset.num_data(),
        }
    layout = group.agree(layout)
    if not rows.ours:
        original(dataset, **given | _placeholder(layout) | {"reference": sample})
    return rows


def _describe(given: Params, rows: int, columns: int) -> dict[str, Any]:
    """The facts about a data set that must be the same on all ranks that have rows."""
    table, names, scores = given["data"], given["feature_name"], given["init_score"]
    layout: dict[str, Any] = {
        _COLUMNS: columns,
        _GROUPS: given["group"] is not None,
        _SCORES: 0 if scores is None else int(np.prod(np.shape(scores))) // rows,
        _NAMES: _tables.column_names(table),
    }
    if given["reference"] is not None:
        return layout
    is_automatic = isinstance(names, str) or names is None
    names = layout[_NAMES] if is_automatic else list(map(str, names))
    kinds = _categories.describe(table) if _tables.is_pandas(table) else None
    categorical = given["categorical_feature"]
    if categorical == "auto" and kinds:
        categorical = [it for it in table.columns if kinds.get(str(it)) is False]
    places = {name: place for place, name in enumerate(names or [])}
    indices = set()
    for it in categorical if isinstance(categorical, list) else []:
        if not isinstance(it, int) and it not in places:
            raise TypeError(f"`categorical_feature` has {it!r}, which is no column")
        indices.add(it if isinstance(it, int) else places[it])
    in_params = Settings(given["params"]).get("categorical_feature")
    return layout | {
        "`feature_name`": names,
        _KINDS: kinds,
        _CATEGORICAL: sorted(indices),
        "the parameter `categorical_feature`": None if indices else in_params,
    }


def _find_bins(
    group: Group,
    dataset: Dataset,
    given: Params,
    layout: dict[str, Any],
    rows: _Rows,
) -> list[bytes]:
    """Finds the bins of the pooled rows. It also sets the data set's categories, whose codes the bins use.

    It returns the all-gathers to replay. In a federated group, it puts a reference into `given` instead.
    """
    comm, params, table = group.comm, given["params"], given["data"]
    if layout[_KINDS] is not None:
        earlier = getattr(given["predictor"], "pandas_categorical", None)
        dataset.pandas_categorical = _categories.pool(
            group, table if rows.ours else None, layout[_KINDS], earlier
        )
    if categorical := layout[_CATEGORICAL]:
        params = _parameters.replace(params, {"categorical_feature": categorical})
    if group.is_federated:
        matrix = _tables.take(table, np.arange(rows.ours), dataset.pandas_categorical)
        reference = _federated_bins.make_reference(comm, matrix, rows.total, params)
        # LightGBM copies these from the reference.
        reference.pandas_categorical = dataset.pandas_categorical
        reference.categorical_feature = given["categorical_feature"]
        given["reference"] = reference
        _WITH_FEDERATED_BINS.add(dataset)
        return []
    chosen, size = _bins.choose_sample(comm.rank, rows.by_rank, params)
    sample = _tables.take(table, chosen, dataset.pandas_categorical)
    return _bins.record_bins(comm, _tables.columns(sample), size, rows.total, params)


def _placeholder(layout: dict[str, Any]) -> Params:
    return {
        "data": np.zeros((1, layout[_COLUMNS])),
        "label": np.zeros(1),
        "weight": np.array([NEGLIGIBLE]),
        "group": [1] if layout[_GROUPS] else None,
        "init_score": np.zeros(layout[_SCORES]) if layout[_SCORES] else None,
        "position": None,
        "feature_name": layout.get("`feature_name`") or "auto",
        "categorical_feature": layout.get(_CATEGORICAL) or "auto",
    }


def is_placeholder(dataset: Dataset) -> bool:
    """Whether this rank has no rows of the data set."""
    if dataset.used_indices is not None:
        return is_placeholder(dataset.reference)
    return dataset in _PLACEHOLDERS


def has_federated_bins(dataset: Dataset) -> bool:
    if dataset.reference is not None:
        return has_federated_bins(dataset.reference)
    return dataset in _WITH_FEDERATED_BINS


def labels_and_weights(dataset: Dataset) -> tuple[Any, Any]:
    """The data set's labels and weights. A row without a weight gets 1, and a placeholder gets 0."""
    labels, weights = dataset.get_field("label"), dataset.get_field("weight")
    weights = np.ones(len(labels)) if weights is None else weights.astype(float)
    return labels.astype(float), weights * (not is_placeholder(dataset))


def keep_table(dataset: Dataset) -> None:
    if dataset.used_indices is not None:
        keep_table(dataset.reference)
    elif (table := dataset.data) is not None:
        # LightGBM 4.2 flattens the arrays of a list in place.
        _KEPT_TABLES.setdefault(dataset, [*table] if isinstance(table, list) else table)


def kept_rows(dataset: Dataset) -> Any:
    """The rows of a built data set as a matrix, or `None` if they are not in memory."""
    if is_placeholder(dataset):
        return np.zeros((1, dataset.num_feature()))
    if dataset.used_indices is not None:
        whole = kept_rows(dataset.reference)
        return None if whole is None else whole[dataset.used_indices]
    table = _KEPT_TABLES.get(dataset)
    if table is None or isinstance(table, str | os.PathLike):
        return None
    all_rows = np.arange(dataset.num_data())
    return _tables.take(table, all_rows, dataset.pandas_categorical)


def kept_text_file(dataset: Dataset) -> str | None:
    """The text file that a built data set's rows came from, or `None` if they came from elsewhere."""
    whole = dataset if dataset.used_indices is None else dataset.reference
    table = _KEPT_TABLES.get(whole)
    if not isinstance(table, str | os.PathLike) or _text_files.has_bins(Path(table)):
        return None
    return os.fspath(table)


def make_folds(group: Group, original: Callable[..., Any], **given: Any) -> Any:
    """Replaces the part of `lightgbm.cv` that splits rows into folds, which fails on a rank without rows."""
    is_empty, folds = is_placeholder(given["full_data"].construct()), given["folds"]
    if is_empty and not hasattr(folds, "__iter__"):
        count = given["nfold"] if folds is None else folds.get_n_splits()
        given["folds"] = [([0], [0])] * count
    return original(**given)
