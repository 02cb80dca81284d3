"""Gives every rank the metrics of the pooled rows, so that all stop at the same round."""

import zlib
from collections.abc import Callable
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from .._communicator import Communicator
from .._sketch import Sketch
from . import _datasets, _quantile_loss
from ._group import Group, apart
from ._parameters import Settings
from ._private import Booster, Dataset, basic

# Each of these metrics is a weighted mean over the rows or the queries, or the square root of such a
# mean. All other metrics, such as AUC, are computed from the predictions of all ranks.
_ROW_MEANS = {
    *("l1", "l2", "rmse", "quantile", "huber", "fair", "poisson", "mape", "gamma"),
    *("tweedie", "binary_logloss", "binary_error", "multi_logloss", "multi_error"),
    *("cross_entropy", "kullback_leibler"),
}
_QUERY_MEANS = {"ndcg", "map"}
_METRIC_PARAMETERS = [
    *("num_threads", "num_class", "alpha", "fair_c", "tweedie_variance_power"),
    *("eval_at", "label_gain", "multi_error_top_k", "auc_mu_weights"),
]


class _Rows(NamedTuple):
    """What a metric is computed from."""

    predictions: Any
    labels: Any
    weights: Any
    query_sizes: Any


def evaluate(
    group: Group | None,
    original: Callable[..., list[Any]],
    booster: Booster,
    data_name: str,
    data_idx: int,
    feval: Any,
) -> list[Any]:
    """Replaces the method of `Booster` that evaluates one data set."""
    group = group if group and group.is_training(booster) else None
    has_own_scores = _quantile_loss.is_used(booster)
    if group is None and not has_own_scores:
        return original(booster, data_name=data_name, data_idx=data_idx, feval=feval)
    built_in = original(booster, data_name=data_name, data_idx=data_idx, feval=None)
    rows = _Evaluation(booster, data_idx)
    values = {it[1]: float(it[2]) for it in built_in}
    if has_own_scores and values:
        values = _measure(rows.local, list(values), rows.settings)
    functions = [it for it in ([feval] if callable(feval) else feval or []) if it]
    if group is None:
        custom = _call(functions, rows.local.predictions, rows.dataset)
    elif group.is_federated:
        values, custom = rows.pool_by_sums(group, values, functions), []
    else:
        values, custom = rows.pool(group.comm, values, functions)
    results = [(it[1], values[it[1]], it[3]) for it in built_in] + custom
    # Before LightGBM 4.7, a result is a plain tuple.
    make = getattr(basic, "EvalResult", lambda *fields: fields)
    return [make(data_name, *it) for it in results]


class _Evaluation:
    """One data set in one round."""

    def __init__(self, booster: Booster, index: int) -> None:
        self._booster, self._index = booster, index
        self.dataset = [booster.train_set, *booster.valid_sets][index]
        self._labels, self._weights = _datasets.labels_and_weights(self.dataset)
        self._query_starts = self.dataset.get_field("group")

    @cached_property
    def settings(self) -> Settings:
        return Settings(self._booster.params)

    @cached_property
    def local(self) -> _Rows:
        if _quantile_loss.is_used(self._booster):
            predictions = _quantile_loss.scores(self._booster, self.dataset)
        else:
            predictions = self._booster._Booster__inner_predict(data_idx=self._index)
        sizes = None if self._query_starts is None else np.diff(self._query_starts)
        return _Rows(predictions, self._labels, self._weights, sizes)

    def pool(
        self, comm: Communicator, values: dict[str, float], functions: list[Any]
    ) -> tuple[dict[str, float], list[Any]]:
        """Returns the built-in metrics of the pooled rows, and the results of `functions`."""
        weights = {name: self._weight_in_mean(name) for name in values}
        others = [name for name, weight in weights.items() if weight is None]
        digest = _digest(self.local) if others or functions else None
        reports = comm.all_gather_value((values, weights, digest))
        # The ranks may all have been given the same validation set.
        is_copy = all(it == reports[0] for it in reports)
        pooled = dict(values)
        if not is_copy:
            for name in values.keys() - others:
                by_rank = [_terms(name, it[0][name], it[1][name]) for it in reports]
                pooled[name] = _mean(name, np.sum(by_rank, axis=0))
        if not others and not functions:
            return pooled, []
        rows = self.local if is_copy else self._gather(comm)
        if others and not is_copy and comm.rank == 0:
            pooled |= _measure(rows, others, self.settings)
        dataset = self.dataset
        if functions and not is_copy:
            dataset = apart(lambda: _labels_only(rows, self.settings).construct())
        # Every rank calls the functions, since they may make collectives. They may also be random, so
        # every rank takes rank 0's results.
        custom = _call(functions, rows.predictions, dataset)
        return comm.broadcast_value((pooled, custom))

    def pool_by_sums(
        self, group: Group, values: dict[str, float], functions: list[Any]
    ) -> dict[str, float]:
        """The built-in metrics of the pooled rows in a federated group."""
        weights = {it: self._weight_in_mean(it) for it in values if it != "auc"}
        others = [f"the metric `{name}`" for name, it in weights.items() if it is None]
        if others or functions:
            group.refuse(
                f"{[*others, 'a metric function'][0]} cannot be used in federated mode, since "
                "it needs the label and the prediction of every row. Use `auc`, or a metric "
                "that is a mean over the rows"
            )
        pooled = {}
        if weights:
            ours = [_terms(name, values[name], it) for name, it in weights.items()]
            sums = group.comm.all_reduce(np.array(ours))
            pooled = dict(zip(weights, map(_mean, weights, sums), strict=True))
        if "auc" in values:
            pooled["auc"] = self._binned_auc(group.comm)
        return pooled

    def _binned_auc(self, comm: Communicator) -> float:
        """The AUC if the rows in each of the sketch's bins had the same prediction.

        Finer bins would show the labels of single rows.
        """
        rows, sketch = self.local, Sketch(1, threads=1)
        if not _datasets.is_placeholder(self.dataset):
            sketch.push(rows.predictions[:, None])
        cuts = sketch.cuts(comm)[0][:-1]
        levels = cuts.searchsorted(rows.predictions, "right")
        return _area(comm.all_reduce(_weights_by_class(rows, levels, len(cuts) + 1)))

    def _weight_in_mean(self, name: str) -> float | None:
        metric, starts = name.partition("@")[0], self._query_starts
        if metric in _ROW_MEANS:
            return float(self._weights.sum())
        if metric in _QUERY_MEANS:
            by_query = np.add.reduceat(self._weights, starts[:-1]) / np.diff(starts)
            return float(by_query.sum())
        if metric == "cross_entropy_lambda":
            return float(np.count_nonzero(self._weights))
        return None

    def _gather(self, comm: Communicator) -> _Rows:
        end = 0 if _datasets.is_placeholder(self.dataset) else None
        return _Rows._make(
            None
            if it is None
            else np.concatenate(comm.all_gather_v(np.ascontiguousarray(it[:end])))
            for it in self.local
        )


def _digest(rows: _Rows) -> list[int]:
    return [zlib.crc32(it.ravel("K")) for it in rows if it is not None]


def _terms(name: str, value: float, weight: float | None) -> tuple[float, float]:
    """One rank's terms in the two sums that `_mean` divides."""
    power = 2 if name == "rmse" else 1
    return (value**power * weight, weight) if weight else (0.0, 0.0)


def _mean(name: str, sums: Any) -> float:
    return float((sums[0] / sums[1]) ** (0.5 if name == "rmse" else 1))


def _call(functions: list[Any], predictions: Any, dataset: Dataset) -> list[Any]:
    results = []
    for function in functions:
        result = function(predictions, dataset)
        results += result if isinstance(result, list) else [result]
    return [(str(it[0]), float(it[1]), bool(it[2])) for it in results]


def _labels_only(rows: _Rows, settings: Settings) -> Dataset:
    params = settings.only("num_threads")
    params |= {"verbosity": -1, "bin_construct_sample_cnt": 1}
    nothing = np.zeros((len(rows.labels), 1), np.float32)
    return basic.Dataset(
        nothing, rows.labels, weight=rows.weights, group=rows.query_sizes, params=params
    )


def _measure(rows: _Rows, names: list[str], settings: Settings) -> dict[str, float]:
    """Has LightGBM compute metrics, for a model without trees whose scores are given."""

    def measure(metrics: list[str], scores: Any) -> dict[str, float]:
        dataset = _labels_only(rows, settings).set_init_score(scores.ravel("F"))
        params = settings.only(*_METRIC_PARAMETERS) | {"metric": metrics}
        params |= {"objective": "none", "force_col_wise": True, "verbosity": -1}
        results = basic.Booster(params, dataset).eval_train()
        return {it[1]: float(it[2]) for it in results}

    if not rows.weights.any():
        return dict.fromkeys(names, np.nan)
    if names == ["auc"]:
        return {"auc": _auc(rows)}
    scores = rows.predictions
    if "auc_mu" in names and settings.objective not in ("none", "custom", "null", "na"):
        # `auc_mu` compares raw scores, so the probabilities are converted back. No other metric is
        # affected, since the other multiclass metrics are means and do not come here.
        scores = np.log(np.maximum(scores, 1e-300))
        if settings.objective not in ("multiclass", "softmax"):
            scores -= np.log(np.maximum(1 - rows.predictions, 1e-300))
    metrics = list(dict.fromkeys(name.partition("@")[0] for name in names))
    return apart(lambda: measure(metrics, scores))


def _auc(rows: _Rows) -> float:
    """LightGBM's AUC, without the cost of making a data set and a booster in every round."""
    distinct, levels = np.unique(rows.predictions, return_inverse=True)
    return _area(_weights_by_class(rows, levels, len(distinct)))


def _weights_by_class(rows: _Rows, levels: Any, count: int) -> Any:
    """The weights of the positive and of the negative rows at each of `count` levels of prediction."""
    classes = rows.labels > 0, rows.labels <= 0
    return np.array([np.bincount(levels, rows.weights * it, count) for it in classes])


def _area(weights_by_class: Any) -> float:
    positive, negative = weights_by_class
    pairs = positive.sum() * negative.sum()
    in_order = (positive * (negative.cumsum() - negative / 2)).sum()
    return float(in_order / pairs) if pairs else 1.0
