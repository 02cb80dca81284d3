"""Makes and updates a `Booster` so that it grows the trees of the pooled rows."""

from collections.abc import Callable
from typing import Any

import numpy as np

from .._errors import UnsupportedError
from . import _datasets, _parameters, _quantile_loss, _row_counts
from ._datasets import NEGLIGIBLE, is_placeholder
from ._group import Group, digest_model, replaying
from ._parameters import QUANTILE_OBJECTIVES, Settings
from ._private import Booster, Dataset, Params

_LOG_LINK = ("poisson", "gamma", "tweedie")
# For each objective, the function that turns the mean label into the first score. For these objectives,
# LightGBM would average the ranks' own first scores. For the other objectives, it pools the labels itself.
_FIRST_SCORES: dict[str, Callable[[float], float]] = {
    **dict.fromkeys(["regression", "huber", "fair"], float),
    **dict.fromkeys(_LOG_LINK, np.log),
    "cross_entropy": lambda mean: np.log(max(mean, 1e-15) / max(1 - mean, 1e-15)),
    "cross_entropy_lambda": lambda mean: np.log(np.expm1(mean)),
}


def create(
    group: Group, original: Callable[..., None], booster: Booster, **given: Any
) -> None:
    """Replaces `Booster.__init__`."""
    dataset = given["train_set"]
    if not hasattr(dataset, "construct"):
        return original(booster, **given)
    params = _parameters.agree(group, given["params"])
    settings = Settings(params)
    if group.is_federated and settings.objective in QUANTILE_OBJECTIVES:
        group.refuse(
            f"the objective `{settings.objective}` cannot be used in federated mode, since "
            "each leaf would give away the residual of one row. `huber` is a robust "
            "objective that needs only sums"
        )
    changes: Params = {"num_machines": group.comm.world_size}
    # LightGBM refuses its `feature` learner itself. Its `voting` learner picks features by each
    # rank's own gains, which are all zero if each rank has one class, so `data` replaces it.
    if not settings.word("tree_learner").startswith("feature"):
        changes["tree_learner"] = "data"
    # With several machines, LightGBM picks the width of a leaf's integer histograms from an
    # estimate of its rows. If that is too low, it reads 32-bit sums as 16-bit ones.
    if settings.is_on("use_quantized_grad"):
        changes["use_quantized_grad"] = False
    _datasets.keep_table(dataset)
    _prepare(group, settings, dataset.construct())
    given["params"] = _parameters.replace(params, changes | _bagging(settings, dataset))
    # A random forest finds its first score when it is made.
    is_wanted = settings.is_forest and settings.is_on("boost_from_average", True)
    score = _first_score(group, settings, dataset) if is_wanted else None
    with replaying(_as_gathered(group, score)):
        original(booster, **given)
    name = (
        "the digest of their `init_model`, or of bins that were found outside the block"
    )
    group.agree({name: digest_model(booster)})
    group.begin_training(booster)
    _row_counts.begin(booster)
    if settings.objective in QUANTILE_OBJECTIVES:
        _quantile_loss.begin(group, booster, settings)


def _prepare(group: Group, settings: Settings, dataset: Dataset) -> None:
    """Checks a training set, and removes what LightGBM would conclude from this rank's rows."""
    problem = _parameters.find_unsupported(Settings(dataset.get_params()))
    if dataset.get_field("position") is not None:
        problem = "`position` cannot be used, since each rank would learn its own position bias"
    if is_placeholder(dataset) and settings.objective == "cross_entropy_lambda":
        problem = "the objective `cross_entropy_lambda` needs rows on every rank"
    if group.is_federated and not _datasets.has_federated_bins(dataset):
        problem = (
            "in federated mode, a training set and its `reference` must be built inside the "
            "block, since their bins would otherwise come from one party's values"
        )
    group.refuse(problem)
    has_scores = dataset.get_field("init_score") is not None
    group.agree({"whether the training set has `init_score`": has_scores})

    if settings.objective in _LOG_LINK:
        # LightGBM refuses labels that are all zero, even if other ranks have other labels.
        labels = dataset.get_field("label")
        count = 0 if is_placeholder(dataset) else np.count_nonzero(labels)
        if group.comm.all_reduce(np.array([count]))[0] and not labels.any():
            dataset.set_field("label", labels + NEGLIGIBLE)


def _bagging(settings: Settings, dataset: Dataset) -> Params:
    """The changes to the parameters that make this rank sample its rows as a single process would."""
    if not settings.number("bagging_freq", 0):
        return {}
    changes, rows = {}, dataset.num_data()
    positive, negative = (
        settings.number(f"{it}_bagging_fraction", 1) for it in ("pos", "neg")
    )
    size = int(rows * settings.number("bagging_fraction", 1))
    if settings.objective == "binary" and min(positive, negative) < 1:
        positives = np.count_nonzero(dataset.get_field("label") > 0)
        size = int(positives * positive) + int((rows - positives) * negative)
        if not positives:
            # LightGBM ignores the fractions for each class if it sees no positive row.
            changes["bagging_fraction"] = negative
    if size:
        return changes
    # LightGBM fails if it expects an empty bag, so this rank's few rows are always used.
    changes = {"bagging_freq": 0}
    if settings.is_forest and settings.number("feature_fraction", 1) == 1:
        # A forest must sample rows or features. This fraction still takes every feature.
        changes["feature_fraction"] = 1 - 1e-12
    return changes


def _first_score(group: Group, settings: Settings, dataset: Dataset) -> float | None:
    """The score that boosting starts from, or `None` if LightGBM finds the right score by itself."""
    link = _FIRST_SCORES.get(settings.objective)
    if link is None or dataset.get_field("init_score") is not None:
        return None
    labels, weights = _datasets.labels_and_weights(dataset)
    if settings.is_on("reg_sqrt") and settings.objective in ("regression", "fair"):
        labels = np.sign(labels) * np.sqrt(np.abs(labels))
    sums = group.comm.all_reduce(np.array([(labels * weights).sum(), weights.sum()]))
    return float(link(sums[0] / sums[1]))


def _as_gathered(group: Group, score: float | None) -> list[bytes]:
    return [] if score is None else [np.full(group.comm.world_size, score).tobytes()]


def update(
    group: Group,
    original: Callable[..., bool],
    booster: Booster,
    train_set: Dataset,
    fobj: Any,
) -> bool:
    """Replaces `Booster.update`, which adds one round of trees."""
    if not group.is_training(booster):
        raise UnsupportedError(
            "LightGBM in a group: this booster is not in training in this block. To go on "
            "from its model, pass it to `lightgbm.train` as `init_model`"
        )
    dataset = booster.train_set if train_set is None else train_set
    if _quantile_loss.is_used(booster):
        if fobj is not None or dataset is not booster.train_set:
            group.refuse(
                "a quantile objective cannot change its training set or objective"
            )
        return _quantile_loss.update(group, booster)
    if dataset is not booster.train_set:
        _prepare(group, Settings(booster.params), dataset.construct())
    if fobj is not None:
        objective = _no_gradients if is_placeholder(dataset) else fobj
        return original(booster, train_set, objective)
    if booster.num_trees():
        return original(booster, train_set)

    settings = Settings(booster.params)
    score = None if settings.is_forest else _first_score(group, settings, dataset)
    is_wanted = settings.is_on("boost_from_average", True)
    with replaying(_as_gathered(group, score if is_wanted else None)):
        found_no_split = original(booster, train_set)
    if found_no_split and score is not None:
        # The model is then the first score, even without `boost_from_average`.
        booster.set_leaf_output(0, 0, score)
    return found_no_split


def _no_gradients(scores: Any, _: Dataset) -> tuple[Any, Any]:
    return np.zeros_like(scores), np.zeros_like(scores)


def add_valid(
    group: Group | None,
    original: Callable[..., Any],
    booster: Booster,
    data: Dataset,
    name: str,
) -> Any:
    """Replaces `Booster.add_valid`."""
    if _quantile_loss.is_used(booster):
        _datasets.keep_table(data)
        _quantile_loss.add_dataset(group, booster, data.construct())
    return original(booster, data, name)


def reset_parameter(
    group: Group, original: Callable[..., Any], booster: Booster, params: Params
) -> Any:
    """Replaces `Booster.reset_parameter`."""
    if group.is_training(booster):
        before = Settings(booster.params)
        after = Settings(_parameters.replace(booster.params, dict(Settings(params))))
        objectives = {before.objective, after.objective}
        if len(objectives) > 1 and objectives & QUANTILE_OBJECTIVES:
            group.refuse("the objective cannot change to or from a quantile objective")
        if problem := _parameters.find_unsupported(after):
            group.refuse(problem)
    return original(booster, params)


def free_dataset(
    group: Group | None, original: Callable[..., Any], booster: Booster
) -> Any:
    """Replaces `Booster.free_dataset`, which is the last thing that `lightgbm.train` does."""
    if group is not None and group.is_training(booster):
        _row_counts.correct(group, booster)
        group.end_training(booster)
    _quantile_loss.end(booster)
    return original(booster)


def refit(group: Group, /, *_: Any, **__: Any) -> None:
    """Replaces `Booster.refit`."""
    group.refuse(
        "`refit` cannot be used, since LightGBM fits the leaves to one rank's rows"
    )
