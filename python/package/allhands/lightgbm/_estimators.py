"""Gives LightGBM's scikit-learn classes the class labels and class weights of the pooled rows."""

from collections import Counter
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import numpy as np

from . import _federated_names
from ._group import Group
from ._private import estimators


def _count_classes(group: Group, labels: Any) -> dict[Any, int]:
    if group.is_federated:
        return _federated_names.count_classes(group.comm, labels)
    classes, counts = np.unique(np.asarray(labels), return_counts=True)
    ours = dict(zip(classes.tolist(), counts.tolist(), strict=True))
    pooled: Counter[Any] = Counter()
    for theirs in group.comm.all_gather_value(ours):
        pooled.update(theirs)
    return dict(sorted(pooled.items()))


def label_encoder(group: Group, original: Callable[[], Any]) -> Any:
    """Replaces `LabelEncoder`. The model keeps the plain encoder that `fit` returns."""

    def fit(labels: Any) -> Any:
        classes = np.array(list(_count_classes(group, labels)))
        ours = np.asarray(labels)
        # This keeps the type of the labels, which predictions will have.
        if ours.size and ours.dtype.kind != "U":
            narrow = classes.astype(ours.dtype)
            classes = narrow if (narrow == classes).all() else classes
        return original().fit(classes)

    return SimpleNamespace(fit=fit)


def class_weights(
    group: Group, original: Callable[..., Any], weights: Any, labels: Any
) -> Any:
    """Replaces `compute_sample_weight`."""
    pooled = _count_classes(group, labels)
    classes, counts = np.array(list(pooled)), np.array(list(pooled.values()))
    is_balanced = isinstance(weights, str) and weights == "balanced"
    by_class = counts.mean() / counts if is_balanced else original(weights, classes)
    group.agree({"`class_weight`": by_class.tolist()})
    return by_class[np.searchsorted(classes, np.ravel(labels))]


def check_rows(
    _: Group, original: Callable[..., Any], *arguments: Any, **options: Any
) -> Any:
    """Replaces the check of the training rows, which wants two rows on this rank."""
    if options.get("ensure_min_samples") == 2:
        options["ensure_min_samples"] = 0
    return original(*arguments, **options)


def check_weights(
    _: Group,
    original: Callable[..., Any],
    weights: Any,
    *arguments: Any,
    **options: Any,
) -> Any:
    """Replaces the check of `sample_weight`, which wants a row on this rank."""
    return original(weights, *arguments, **options) if np.size(weights) else None


# Older releases of LightGBM have only `_LGBMCheckXY`.
_ROW_CHECK = (
    "_LGBMValidateData" if hasattr(estimators, "_LGBMValidateData") else "_LGBMCheckXY"
)
# The keys are the names under which `lightgbm.sklearn` has imported scikit-learn's functions.
REPLACEMENTS: dict[str, Callable[..., Any]] = {
    "_LGBMLabelEncoder": label_encoder,
    "_LGBMComputeSampleWeight": class_weights,
    "_LGBMCheckSampleWeight": check_weights,
    _ROW_CHECK: check_rows,
}
