"""LightGBM through the hub: it trains the pooled model, and a party learns only sums."""

import inspect
import re

import allhands
import lightgbm
import numpy as np
import pytest
import scipy.sparse
from allhands.lightgbm import network
from federated_support import job
from lightgbm_support import (
    ALL,
    ONE_EMPTY,
    ROWS,
    SETTINGS,
    TARGET,
    UNEVEN,
    WEIGHTS,
    train,
)
from support import raises

# Every value here has enough rows for a bin of its own, so the bins are those of one process.
STEPS = np.floor(ROWS * [8, 8, 1.05, 1, 4]) - [0, 3, 0, 0, 5]
CLASSES = np.digitize(np.arange(900), [300, 500])


@pytest.fixture
def federated(tmp_path):
    def run(work, shares=UNEVEN, name="job", **settings):
        """The job, and each party's result of `work(share, params)`."""

        def party(comm):
            with network(comm) as params:
                return work(shares[comm.rank], SETTINGS | params)

        with job(tmp_path / name, len(shares)) as ours:
            return ours, ours.on_threads(party, **settings)

    return run


def assert_same_model(boosters, expected, rows):
    assert len({it.model_to_string() for it in boosters}) == 1
    assert np.ptp(expected.predict(rows), axis=0).max() > 0.1
    # SHAP values depend on the leaves, and on the number of rows in each node.
    ours, theirs = (
        it.predict(rows, pred_contrib=True) for it in (boosters[0], expected)
    )
    np.testing.assert_allclose(ours, theirs, 1e-4, 1e-4)


def patients(share):
    """The wards of the first nine rows are rare, and so is one grade."""
    pandas = pytest.importorskip("pandas")
    wards = np.array(["east", "süd", "west"], object)[ROWS[:, 3].astype(int) % 3]
    wards[:9] = "Ward of Ada Lovelace"
    grades = np.array(["low", "middle", "high"], object)[CLASSES]
    grades[-3:] = "unheard-of"
    order = ["low", "middle", "high", "unheard-of"]
    return pandas.DataFrame(
        {
            "age": ROWS[share, 0],
            "ward": pandas.Categorical(wards[share]),
            "floor": pandas.Categorical(STEPS[share, 4]),
            "grade": pandas.Categorical(grades[share], order, ordered=True),
        }
    )


@pytest.mark.parametrize("shares", [UNEVEN, ONE_EMPTY], ids=["uneven", "one empty"])
def test_each_objective_gives_the_pooled_model(federated, shares):
    cases = [
        (TARGET, {"objective": "regression"}),
        (TARGET, {"objective": "gamma", "metric": "gamma"}),
        (CLASSES, {"objective": "poisson", "boosting": "rf", "feature_fraction": 0.7}),
        (CLASSES == 2, {"objective": "binary"}),
        (CLASSES, {"objective": "multiclass", "num_class": 3}),
        (CLASSES, {"objective": "multiclassova", "num_class": 3}),
        (ROWS[:, 1] // 0.25, {"objective": "lambdarank"}),
    ]

    def work(share, params):
        # A group only estimates the rows to which this limit applies.
        rows, params, boosters = STEPS[share], params | {"min_data_per_group": 1}, []
        for labels, settings in cases:
            fields = {"weight": WEIGHTS[share], "categorical_feature": [3]}
            if settings["objective"] == "lambdarank":
                fields["group"] = [10] * (len(rows) // 10)
            boosters.append(train(params | settings, rows, labels[share], 2, **fields))
        return boosters

    for expected, *boosters in zip(work(ALL, SETTINGS), *federated(work, shares)[1]):
        assert_same_model(boosters, expected, STEPS)


@pytest.mark.parametrize(
    ("form", "settings"),
    [
        (scipy.sparse.csc_matrix, {"categorical_column": "3"}),
        (np.float32, {"zero_as_missing": True}),
        (np.array, {"use_missing": False}),
        (np.array, {"bin_construct_sample_cnt": 900}),
    ],
)
def test_tables_and_parameters_of_bins_give_the_pooled_model(federated, form, settings):
    rows = STEPS * [0.1, 0.1, 1, 1, 1]

    def work(share, params):
        return train(params | settings, form(rows[share]), TARGET[share])

    assert_same_model(federated(work)[1], work(ALL, SETTINGS), rows)


def test_two_parties_may_have_splits_so_large_that_lightgbm_scatters_them(federated):
    def work(share, params):
        params = params | {"max_cat_threshold": 600}
        return train(params, STEPS[share], TARGET[share], categorical_feature=[3])

    boosters = federated(work, [slice(0, 300), slice(300, 900)])[1]
    assert_same_model(boosters, work(ALL, SETTINGS), STEPS)


@pytest.mark.parametrize(
    ("settings", "min_rows", "most_bins"),
    [({}, 10, 90), ({}, 100, 9), ({"max_bin_by_feature": [9, 255]}, 10, 9)],
)
def test_bins_have_enough_rows_and_show_no_value(
    federated, settings, min_rows, most_bins
):
    values = np.exp(5 * ROWS[:, 0]) + ROWS[:, 1]
    rows = np.column_stack([values, np.ones(900)])
    rows[values.argmax(), 0] = np.inf

    def work(share, params):
        # This tree is so large that it splits between all bins.
        params = params | settings | {"num_leaves": 200, "min_sum_hessian_in_leaf": 0.5}
        return train(params, rows[share], values[share], 1)

    booster = federated(work, federated_min_rows=min_rows)[1][0]
    text = booster.model_to_string()
    thresholds = np.sort(np.array(re.search("threshold=(.*)", text)[1].split(), float))
    counts = np.bincount(thresholds.searchsorted(values))
    assert counts.min() >= min_rows and most_bins / 3 < len(counts) <= most_bins
    low, high = map(float, re.search(r"feature_infos=\[(.*?):(.*?)\]", text).groups())
    assert min(np.sum(values <= low), np.sum(values > high)) >= min_rows
    assert abs(values[:, None] - thresholds).min() > 1e-9


@pytest.mark.parametrize("shares", [UNEVEN, ONE_EMPTY], ids=["uneven", "one empty"])
def test_rare_categories_stay_at_home_and_count_as_missing(federated, shares):
    def work(share, params):
        return train(params, patients(share).drop(columns="age"), TARGET[share])

    ours, boosters = federated(work, shares)
    common = [["east", "süd", "west"], [-5, -4, -3, -2], ["low", "middle", "high"]]
    assert boosters[0].pandas_categorical == common
    seen = [it for rank in range(3) for it in ours.seen_by_party(rank)]
    assert not re.search(b"Lovelace|unheard", b"".join(seen + ours.seen_by_hub()))


def test_a_rare_code_gets_no_bin(federated):
    codes = 1.0 + CLASSES
    codes[:9], codes[25:35] = 0, 77

    def work(share, params):
        rows = codes[share, None]
        return train(params, rows, TARGET[share], 1, categorical_feature=[0])

    infos = federated(work)[1][0].dump_model()["feature_infos"]
    assert sorted(infos["Column_0"]["values"]) == [-1, 1, 2, 3, 77]


@pytest.mark.parametrize(
    ("change", "text"),
    [
        (lambda it: it.reorder_categories(it.categories[::-1]), "no common order"),
        (lambda it: it.rename_categories(range(4)), "another type"),
    ],
)
def test_categories_that_differ_in_order_or_type_are_refused(federated, change, text):
    def work(share, params):
        rows = patients(ALL)
        if share.start:
            rows["grade"] = change(rows.grade.cat)
        with pytest.raises(allhands.MismatchError, match=f"'grade' have {text}"):
            train(params, rows, TARGET)

    federated(work)


@pytest.mark.parametrize(
    ("labels", "shares"),
    [
        (np.array(["low", "middle", "high"])[CLASSES], ONE_EMPTY),
        (CLASSES > 0, UNEVEN),
        (CLASSES * 5.0, UNEVEN),
    ],
    ids=["text", "boolean", "float"],
)
def test_a_classifier_knows_the_classes_of_all_parties(federated, labels, shares):
    pytest.importorskip("sklearn")

    def work(share, params):
        model = lightgbm.LGBMClassifier(
            n_estimators=2, class_weight="balanced", **params
        )
        return model.fit(STEPS[share], labels[share])

    expected, models = work(ALL, SETTINGS), federated(work, shares)[1]
    assert_same_model([it.booster_ for it in models], expected.booster_, STEPS)
    for model in models:
        assert model.classes_.tolist() == expected.classes_.tolist()
        assert model.classes_.dtype == labels.dtype


@pytest.mark.parametrize("shares", [UNEVEN, ONE_EMPTY], ids=["uneven", "one empty"])
def test_metrics_and_early_stopping_are_those_of_the_pooled_rows(federated, shares):
    labels = TARGET + np.random.default_rng(1).normal(0, 2, (2, 900)) > 3

    def work(share, params):
        rows, held = (
            lightgbm.Dataset(STEPS[share], it[share], weight=WEIGHTS[share])
            for it in labels
        )
        params = params | {"objective": "binary", "metric": "binary,rmse,auc"}
        params |= {"early_stopping_round": 2, "first_metric_only": True}
        booster = lightgbm.train(params | {"learning_rate": 0.7}, rows, 30, [held])
        return booster.best_iteration, dict(booster.best_score["valid_0"])

    (rounds, expected), results = work(ALL, SETTINGS), federated(work, shares)[1]
    assert results[0] == results[1] == results[2]
    assert 1 < results[0][0] == rounds < 20
    assert results[0][1].pop("auc") == pytest.approx(expected.pop("auc"), abs=0.001)
    assert results[0][1] == pytest.approx(expected)


def test_cross_validation_pools_the_folds_of_a_custom_objective(federated):
    def gradients(scores, rows):
        return scores - rows.get_label(), np.ones(len(scores))

    def work(share, params):
        rows = lightgbm.Dataset(STEPS[share], TARGET[share])
        is_odd = np.arange(900)[share] % 2 == 1
        folds = [(np.flatnonzero(it), np.flatnonzero(~it)) for it in (is_odd, ~is_odd)]
        params = params | {"objective": gradients, "metric": "l1"}
        return lightgbm.cv(params, rows, 2, folds)["valid l1-mean"]

    assert federated(work)[1] == [pytest.approx(work(ALL, SETTINGS))] * 3


def test_only_sums_depend_on_which_party_has_which_rows(federated):
    pytest.importorskip("sklearn")
    labels = np.where(ROWS[:, 0] + ROWS[:, 1] > 1, "ill", "well")

    def work(share, params):
        rows = lightgbm.Dataset(ROWS[share], CLASSES[share])
        lightgbm.train(params | {"objective": "poisson"}, rows, 1, [rows])
        model = lightgbm.LGBMClassifier(
            n_estimators=2, class_weight={"ill": 2}, **params
        )
        table = patients(share)
        model.fit(table, labels[share])
        rows = lightgbm.Dataset(table, labels[share] == "ill")
        lightgbm.train(
            params | {"objective": "binary", "metric": "auc"}, rows, 2, [rows]
        )

    def other_results(name, shares):
        results = federated(work, shares, name)[0].transcript(0, "result")
        return [(call, None if ", Sum" in call else data) for call, data in results]

    # In the second job, parties 1 and 2 have other numbers of rows, and other values and categories.
    expected = other_results("first", UNEVEN)
    assert sum(call.startswith("reduce_scatter") for call, _ in expected) > 20
    assert (
        other_results("second", [UNEVEN[0], slice(700, 900), slice(30, 700)])
        == expected
    )


def test_what_would_show_single_rows_is_refused(federated, tmp_path):
    pytest.importorskip("sklearn")
    params = SETTINGS | {"pre_partition": True}
    built_alone = {
        it.stop: lightgbm.Dataset(ROWS[it], TARGET[it], params=params).construct()
        for it in UNEVEN
    }

    def work(share, params):
        def refused(text):
            return pytest.raises(allhands.UnsupportedError, match=text)

        rows = lightgbm.Dataset(STEPS[share], CLASSES[share] > 0)
        for objective in "l1", "quantile", "mape":
            with refused("residual of one row"):
                lightgbm.train(params | {"objective": objective}, rows)
        with refused("`average_precision` cannot be used in federated mode"):
            lightgbm.train(params | {"metric": "average_precision"}, rows, 1, [rows])
        with refused("a metric function cannot be used in federated mode"):
            lightgbm.train(params, rows, 1, [rows], feval=lambda *_: ("own", 0, True))
        with refused("cannot be a file"):
            train(params, tmp_path / "rows.csv", None)
        with refused("must be built inside the block"):
            lightgbm.train(params, built_alone[share.stop])
        with refused("a class has fewer than `federated_min_rows` rows"):
            labels = np.where(np.arange(900) < 9, "rare disease", CLASSES.astype(str))
            lightgbm.LGBMClassifier(**params).fit(STEPS[share], labels[share])

    federated(work)


def test_an_exchange_that_is_not_known_to_be_safe_is_refused(federated, monkeypatch):
    def work(share, params):
        # Without our wrapper, LightGBM gathers bins that it has found from this party's values.
        build = inspect.unwrap(lightgbm.Dataset._lazy_init)
        monkeypatch.setattr(lightgbm.Dataset, "_lazy_init", build)
        lightgbm.Dataset(ROWS[share], TARGET[share], params=params).construct()

    with pytest.raises(
        allhands.InvalidInputError, match="exchange that we do not know"
    ):
        federated(work)


def test_the_text_of_an_exception_stays_at_home(tmp_path):
    def party(comm):
        comm.barrier()
        kind = KeyError if comm.rank == 1 else allhands.AbortedError
        with pytest.raises(kind) as caught, comm, network(comm) as params:
            if comm.rank == 1:
                raise KeyError("Ada Lovelace")
            train(SETTINGS | params, ROWS, TARGET)
        return str(caught.value)

    with job(tmp_path) as ours:
        first, _, last = ours.on_threads(party)
    assert "KeyError" in first and "Lovelace" not in first + last
    seen = ours.seen_by_hub() + ours.seen_by_party(0)
    assert b"Lovelace" not in b"".join(seen)


def test_parties_that_sample_other_columns_get_no_model(federated):
    def work(share, params):
        change = lightgbm.reset_parameter(feature_fraction=[0.5 if share.start else 1])
        rows = lightgbm.Dataset(STEPS[share], TARGET[share])
        lightgbm.train(params, rows, 1, callbacks=[change])

    with raises(allhands.MismatchError, [0], "reduce_scatter"):
        federated(work)
