"""Writes the true number of pooled rows into each node of a trained model.

In a group, LightGBM estimates a node's rows from the sum of their Hessians, which can be far off. No
prediction uses these counts, but SHAP values (`pred_contrib`) do.
"""

import re
from collections.abc import Iterator
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import NDArray

from . import _datasets
from ._group import Group
from ._parameters import Settings
from ._private import Booster
from ._quantile_loss import predict

# The most leaf numbers that one prediction returns, which bounds its memory.
_CHUNK = 1 << 22
# How many of a booster's trees came from `init_model`. Those trees keep the counts that they have.
_EARLIER_TREES: WeakKeyDictionary[Booster, int] = WeakKeyDictionary()


def begin(booster: Booster) -> None:
    _EARLIER_TREES[booster] = booster.num_trees()


def correct(group: Group, booster: Booster) -> None:
    """Replaces the booster's estimated counts with true ones. Every rank must call it.

    It loads the model anew, so the booster cannot be trained further.
    """
    # Without `tree_sizes`, LightGBM finds the trees in the text by itself.
    text = re.sub(r"(?m)^tree_sizes=.*\n", "", booster.model_to_string(-1), count=1)
    head, *trees = re.split(r"(?m)^(?=Tree=\d+$)", text)
    sizes = [_field(tree, "num_leaves")[0] for tree in trees]
    starts = np.cumsum([0, *sizes])
    counts = np.zeros(starts[-1], np.int64)
    for leaves in _leaves_of_rows(booster, len(trees)) if trees else ():
        counts += np.bincount((leaves + starts[:-1]).ravel(), minlength=len(counts))
    # No rank has rows to count if they all came from binary files.
    if not group.comm.all_reduce(counts).any():
        return
    for index in range(_EARLIER_TREES.pop(booster), len(trees)):
        of_leaves = counts[starts[index] : starts[index + 1]].tolist()
        trees[index] = _with_counts(trees[index], of_leaves)
    booster.model_from_string("".join([head, *trees]))


def _leaves_of_rows(booster: Booster, trees: int) -> Iterator[NDArray[Any]]:
    """Each of this rank's training rows, as its leaf in each tree."""
    dataset = booster.train_set
    if _datasets.is_placeholder(dataset):
        return
    if (rows := _datasets.kept_rows(dataset)) is not None:
        step = max(1, _CHUNK // trees)
        for start in range(0, rows.shape[0], step):
            leaves = predict(booster, rows[start : start + step], 0, pred_leaf=True)
            yield leaves.reshape(-1, trees)
    elif (path := _datasets.kept_text_file(dataset)) is not None:
        has_header = Settings(dataset.params).is_on("header")
        leaves = predict(booster, path, 0, pred_leaf=True, data_has_header=has_header)
        leaves = leaves.reshape(-1, trees).astype(np.int64)
        yield leaves if dataset.used_indices is None else leaves[dataset.used_indices]


def _field(tree: str, name: str) -> list[int]:
    found = re.search(rf"(?m)^{name}=(.*)$", tree)
    return [*map(int, found[1].split())] if found else []


def _with_counts(tree: str, of_leaves: list[int]) -> str:
    children = [*zip(_field(tree, "left_child"), _field(tree, "right_child"))]
    of_nodes = [0] * len(children)
    # A node comes before its children, and leaf i is the child ~i.
    for node in reversed(range(len(children))):
        of_nodes[node] = sum(
            of_nodes[it] if it >= 0 else of_leaves[~it] for it in children[node]
        )
    for name, counts in ("leaf_count", of_leaves), ("internal_count", of_nodes):
        line = f"{name}={' '.join(map(str, counts))}"
        tree = re.sub(rf"(?m)^{name}=.*$", line, tree, count=1)
    return tree
