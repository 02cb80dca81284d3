"""LightGBM's scikit-learn classes in a group."""

import pickle

import lightgbm
import numpy as np
import pytest
from lightgbm_support import ALL, ONE_EMPTY, ROWS, SETTINGS, TARGET, WEIGHTS, in_group

pytest.importorskip("sklearn")

SHARES = pytest.mark.parametrize(
    "shares",
    [[slice(0, 1), slice(1, 300), slice(300, 900)], ONE_EMPTY],
    ids=["one row", "one empty"],
)
CLASSES = np.digitize(np.arange(900), [300, 500])
NAMES = np.array(["low", "middle", "high"])[CLASSES]


@SHARES
@pytest.mark.parametrize(
    ("labels", "class_weight"),
    [
        (CLASSES > 0, None),
        (NAMES, None),
        (NAMES.astype(object), {"middle": 2, "high": 3}),
        (CLASSES.astype(np.int8) * 5, "balanced"),
    ],
)
def test_a_classifier_knows_the_classes_of_all_ranks(labels, class_weight, shares):
    def work(share, params):
        model = lightgbm.LGBMClassifier(
            n_estimators=3, class_weight=class_weight, **params
        )
        return model.fit(ROWS[share], labels[share], sample_weight=WEIGHTS[share])

    expected = work(ALL, SETTINGS)
    for model in map(pickle.loads, map(pickle.dumps, in_group(work, shares))):
        assert model.classes_.tolist() == expected.classes_.tolist()
        assert model.predict_proba(ROWS) == pytest.approx(
            expected.predict_proba(ROWS), abs=1e-5
        )
    assert model.predict(ROWS).dtype == labels.dtype


@SHARES
@pytest.mark.filterwarnings("ignore:The argument 'eval_set' is deprecated")
def test_a_regressor_is_evaluated_on_the_rows_of_all_ranks(shares):
    def worst(labels, predictions):
        return "worst", abs(labels - predictions).max(), False

    def work(share, params):
        model = lightgbm.LGBMRegressor(n_estimators=3, tree_learner="data", **params)
        held = [(ROWS[share], TARGET[share] * 2)]
        model.fit(ROWS[share], TARGET[share], eval_set=held, eval_metric=worst)
        return dict(model.best_score_["valid_0"])

    assert in_group(work, shares) == [pytest.approx(work(ALL, SETTINGS))] * 3
