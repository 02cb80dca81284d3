"""Boosting for the objectives `regression_l1`, `quantile` and `mape`.

These objectives set each leaf to a quantile of its rows' residuals. LightGBM takes the plain mean of
the ranks' own quantiles, which is far off if the ranks' rows differ. So here LightGBM only grows each
tree, from our gradients, and we set the leaves. LightGBM's running scores cannot be corrected after
that, so we keep our own scores.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import NDArray

from . import _datasets
from ._group import Group
from ._parameters import Settings
from ._private import Booster, Dataset, basic
from ._quantiles import pooled_quantiles


@dataclass
class _Scores:
    """The sum of the model's first `rounds` trees for each row of one data set."""

    rows: Any
    rounds: int = 0
    values: Any = None


@dataclass
class _State:
    objective: str
    # The rounds of `init_model`, which LightGBM has put into each `init_score`.
    earlier_rounds: int
    scores: dict[Dataset, _Scores] = field(default_factory=dict)


_STATES: WeakKeyDictionary[Booster, _State] = WeakKeyDictionary()


def begin(group: Group, booster: Booster, settings: Settings) -> None:
    _STATES[booster] = _State(settings.objective, booster.current_iteration())
    add_dataset(group, booster, booster.train_set)


def end(booster: Booster) -> None:
    _STATES.pop(booster, None)


def is_used(booster: Booster) -> bool:
    return booster in _STATES


def add_dataset(group: Group | None, booster: Booster, dataset: Dataset) -> None:
    state, rows = _STATES[booster], _datasets.kept_rows(dataset)
    problem = (
        f"the objective `{state.objective}` needs the rows of each data set in memory. Pass "
        "an array or a frame, and `free_raw_data=False` if the data set is built beforehand"
    )
    if group is not None:
        group.refuse(problem if rows is None else None)
    elif rows is None:
        raise basic.LightGBMError(problem)
    state.scores[dataset] = _Scores(rows)


def roll_back(_: Group | None, original: Callable[..., Any], booster: Booster) -> Any:
    """Replaces `Booster.rollback_one_iter`."""
    if is_used(booster):
        for it in _STATES[booster].scores.values():
            it.values = None
    return original(booster)


def scores(booster: Booster, dataset: Dataset) -> NDArray[np.float64]:
    """What the model now predicts for this rank's rows of a data set."""
    state, rounds = _STATES[booster], booster.current_iteration()
    known = state.scores[dataset]
    if known.values is None:
        first = dataset.get_field("init_score")
        known.values = np.zeros(dataset.num_data()) if first is None else first
        known.rounds = state.earlier_rounds
    if known.rounds < rounds:
        added = predict(booster, known.rows, known.rounds, raw_score=True)
        known.values, known.rounds = known.values + added, rounds
    return np.asarray(known.values)


def predict(booster: Booster, rows: Any, start: int, **kind: bool) -> Any:
    """The flat prediction of the booster's rounds from `start` on."""
    # LightGBM has one number of threads for the process, and each call sets it anew.
    threads = Settings(booster.params).only("num_threads")
    return booster.predict(rows, start, -1, **kind, **threads).ravel()


def update(group: Group, booster: Booster) -> bool:
    """Adds a tree, and returns whether LightGBM has found no split."""
    state, dataset = _STATES[booster], booster.train_set
    settings = Settings(booster.params)
    labels, weights = _datasets.labels_and_weights(dataset)
    hessians, fraction = weights, 0.5
    if state.objective == "quantile":
        fraction = float(np.float32(settings.number("alpha", 0.9)))
    elif state.objective == "mape":
        weights = weights / np.maximum(1, np.abs(labels))

    def quantiles(values: Any, leaves: Any, count: int) -> NDArray[np.float64]:
        return pooled_quantiles(group.comm, values, weights, leaves, count, fraction)

    tree, first_score = booster.current_iteration(), 0.0
    if is_first := not tree and dataset.get_field("init_score") is None:
        one_leaf = np.zeros(len(labels), int)
        first_score = float(np.float32(quantiles(labels, one_leaf, 1)[0]))
    bias = first_score if settings.is_on("boost_from_average", True) else 0.0
    before = scores(booster, dataset) + bias
    residuals = labels - before
    slopes = -np.sign(residuals)
    if state.objective == "quantile":
        slopes = np.where(residuals <= 0, 1 - fraction, -fraction)

    if _grow_tree(booster, state.objective, slopes * weights, hessians):
        if is_first:
            booster.set_leaf_output(0, 0, first_score)
        return True
    known = state.scores[dataset]
    leaves = predict(booster, known.rows, tree, pred_leaf=True)
    count = int(group.comm.all_reduce(np.array([leaves.max() + 1]), "max")[0])
    steps = quantiles(residuals, leaves, count) * settings.number("learning_rate", 0.1)
    for leaf, step in enumerate(steps):
        booster.set_leaf_output(tree, leaf, bias + step)
    known.values, known.rounds = before + steps[leaves], tree + 1
    return False


def _grow_tree(booster: Booster, objective: str, gradients: Any, hessians: Any) -> bool:
    def set_objective(name: str) -> None:
        text = basic._c_str(f"objective={name}")
        basic._safe_call(basic._LIB.LGBM_BoosterResetParameter(booster._handle, text))

    # LightGBM takes gradients only while it has no objective. The objective is set again afterwards,
    # since the model must name it.
    set_objective("none")
    try:
        return bool(booster._Booster__boost(grad=gradients, hess=hessians))
    finally:
        set_objective(objective)
