"""Objectives, sampling and metrics in a group, compared with one process that has all the rows."""

import allhands
import lightgbm
import numpy as np
import pytest
from allhands.lightgbm import network
from lightgbm_support import (
    ALL,
    ONE_EMPTY,
    ROWS,
    SETTINGS,
    TARGET,
    UNEVEN,
    WEIGHTS,
    assert_pooled,
    in_group,
    train,
)
from support import on_threads, raises

SHARES = pytest.mark.parametrize(
    "shares", [UNEVEN, ONE_EMPTY], ids=["uneven", "one empty"]
)
CLASSES = np.digitize(np.arange(900), [300, 500])
LABELS = {
    "regression": TARGET,
    "huber": TARGET,
    "fair": TARGET,
    "gamma": TARGET,
    "poisson": CLASSES,
    "tweedie": CLASSES,
    "xentropy": TARGET / 7,
    "binary": CLASSES == 2,
    "multiclass": CLASSES,
    "multiclassova": CLASSES,
    "lambdarank": (ROWS[:, 1] * 4).astype(int),
}


def objective_settings(objective):
    return {"objective": objective, "num_class": 3 if "multi" in objective else 1}


def data_set(objective, share, **fields):
    labels = LABELS.get(objective, TARGET)[share]
    queries = [10] * (len(labels) // 10) if objective == "lambdarank" else None
    return lightgbm.Dataset(
        ROWS[share], labels, weight=WEIGHTS[share], group=queries, **fields
    )


def trainer(objective, rounds=3, keeps_training=False, **settings):
    def work(share, params):
        params = params | objective_settings(objective) | settings
        rows = data_set(objective, share)
        return lightgbm.train(
            params, rows, rounds, keep_training_booster=keeps_training
        )

    return work


@SHARES
@pytest.mark.parametrize("objective", LABELS)
def test_each_objective_gives_the_pooled_model(objective, shares):
    assert_pooled(trainer(objective), shares)


@pytest.mark.parametrize(
    ("objective", "settings"),
    [
        ("regression", {"tree_learner": "voting"}),
        ("binary", {"tree_type": "voting", "top_k": 1}),
        ("regression", {"reg_sqrt": True}),
        ("regression", {"boost_from_average": False}),
        ("regression", {"boosting": "dart", "skip_drop": 0, "drop_rate": 0.5}),
        ("poisson", {"boosting": "rf", "feature_fraction": 0.7}),
        ("regression", {"monotone_constraints": [1, -1, 0, 0, 0]}),
        ("binary", {"is_unbalance": True}),
        ("xentlambda", {}),
    ],
    ids=str,
)
def test_other_settings_give_the_pooled_model(objective, settings, monkeypatch):
    monkeypatch.setitem(LABELS, "xentlambda", TARGET / 7)
    assert_pooled(trainer(objective, **settings))


def test_quantized_gradients_are_not_used_since_their_sums_overflow():
    random = np.random.default_rng(0)
    rows = np.sort(random.normal(size=(9000, 1)), axis=0)
    labels = 6 * rows[:, 0] + random.logistic(size=9000) > 3

    def fit(is_quantized):
        def work(share, params):
            params = params | {"objective": "binary", "num_grad_quant_bins": 64}
            params |= {"use_quantized_grad": is_quantized}
            return train(params, rows[share], labels[share], 20).predict(rows)

        return in_group(work, [slice(0, 4500), slice(4500, None)])[0]

    np.testing.assert_allclose(fit(True), fit(False))


@pytest.mark.parametrize("objective", ["regression", "l1"])
@pytest.mark.parametrize("from_average", [True, False])
def test_a_model_without_a_split_predicts_the_pooled_average(objective, from_average):
    def work(share, params):
        params = params | {"objective": objective, "boost_from_average": from_average}
        return train(params | {"min_gain_to_split": 1e9}, ROWS[share], TARGET[share])

    expected = np.median(TARGET) if objective == "l1" else TARGET.mean()
    for booster in in_group(work):
        assert booster.predict(ROWS[:1]) == pytest.approx(expected)


@SHARES
@pytest.mark.parametrize("objective", ["mae", "quantile", "mape"])
def test_quantile_objectives_come_as_close_as_one_process(objective, shares):
    def work(share, params):
        rows, history = lightgbm.Dataset(ROWS[share], TARGET[share]), {}
        booster = lightgbm.train(
            params | {"objective": objective, "alpha": 0.8},
            rows,
            12,
            valid_sets=[rows, lightgbm.Dataset(ROWS[share], TARGET[share])],
            callbacks=[lightgbm.record_evaluation(history)],
        )
        return booster, [
            it for by_metric in history.values() for it in by_metric.values()
        ]

    def loss(booster):
        errors = TARGET - booster.predict(ROWS)
        if objective == "quantile":
            return np.maximum(0.8 * errors, -0.2 * errors).mean()
        return np.mean(
            abs(errors) / (np.maximum(TARGET, 1) if objective == "mape" else 1)
        )

    # Many splits tie, since all gradients have the same size, so the trees need not be the same.
    expected, _ = work(ALL, SETTINGS)
    for booster, histories in in_group(work, shares):
        assert booster.dump_model()["objective"] == expected.dump_model()["objective"]
        assert loss(booster) == pytest.approx(loss(expected), rel=0.05)
        assert [it[-1] for it in histories] == pytest.approx([loss(booster)] * 2)


@pytest.mark.parametrize("weights", [np.ones(900), WEIGHTS], ids=["plain", "weighted"])
def test_each_leaf_is_the_exact_quantile_of_its_pooled_rows(weights):
    labels, weights = (TARGET - 3).astype(np.float32), weights.astype(np.float32)

    def work(share, params):
        params = params | {"objective": "quantile", "alpha": 0.75, "learning_rate": 1}
        return train(params, ROWS[share], labels[share], 1, weight=weights[share])

    booster = in_group(work)[0]
    leaves, predictions = (
        booster.predict(ROWS, pred_leaf=True).ravel(),
        booster.predict(ROWS),
    )
    assert leaves.max() > 2
    for leaf in set(leaves):
        values, sums = labels[leaves == leaf], weights[leaves == leaf].cumsum()
        expected = values[sums > 0.75 * sums[-1]][0]
        if (weights == 1).all():
            expected = np.quantile(values, 0.75)
        assert predictions[leaves == leaf] == pytest.approx(expected, abs=1e-6)


def test_a_quantile_booster_rolls_back_and_is_evaluated_after_the_block():
    def work(share, params):
        booster = lightgbm.Booster(params | {"objective": "l1"}, data_set("l1", share))
        for step in (
            booster.update,
            booster.update,
            booster.rollback_one_iter,
            booster.update,
        ):
            step()
        return booster

    booster = in_group(work)[0]
    assert booster.predict(ROWS) == pytest.approx(
        in_group(trainer("l1", 2))[0].predict(ROWS)
    )
    [result] = booster.eval(
        lightgbm.Dataset(ROWS, TARGET, reference=booster.train_set), "all"
    )
    assert result[2] == pytest.approx(abs(booster.predict(ROWS) - TARGET).mean())


@SHARES
def test_a_custom_objective_gives_the_pooled_model(shares):
    def gradients(scores, rows):
        return scores - rows.get_label(), np.ones(len(scores))

    def work(share, params):
        return train(params | {"objective": gradients}, ROWS[share], TARGET[share])

    assert_pooled(work, shares)


@SHARES
@pytest.mark.parametrize("objective", ["regression", "multiclass"])
def test_training_goes_on_from_a_model_or_from_scores(objective, shares):
    def from_model(share, params):
        params, rows = (
            params | objective_settings(objective),
            data_set(objective, share),
        )
        return lightgbm.train(
            params, rows, 2, init_model=trainer(objective, 1)(share, params)
        )

    def from_scores(share, params):
        scores = ROWS[share, :3] if objective == "multiclass" else TARGET[share] / 2
        rows = data_set(objective, share, init_score=scores)
        return lightgbm.train(params | objective_settings(objective), rows, 2)

    assert_pooled(from_model, shares)
    assert_pooled(from_scores, shares)


@SHARES
@pytest.mark.parametrize(
    ("objective", "settings"),
    [
        ("binary", {"bagging_freq": 1, "bagging_fraction": 0.4}),
        ("binary", {"bagging_freq": 1, "neg_bagging_fraction": 0.3}),
        (
            "binary",
            {"data_sample_strategy": "goss", "top_rate": 0.4, "other_rate": 0.4},
        ),
        ("binary", {"boosting": "rf", "bagging_freq": 1, "bagging_fraction": 0.5}),
        ("l1", {"bagging_freq": 2, "bagging_fraction": 0.4, "feature_fraction": 0.8}),
    ],
    ids=str,
)
def test_sampled_rows_give_nearly_the_pooled_model(objective, settings, shares):
    def rows_in_last_tree(booster):
        return booster.dump_model()["tree_info"][-1]["tree_structure"]["internal_count"]

    # A finished model counts all rows, and not only those that were sampled.
    work = trainer(objective, 12, keeps_training=True, **settings)
    booster, expected = in_group(work, shares)[0], work(ALL, SETTINGS)
    assert rows_in_last_tree(booster) == pytest.approx(
        rows_in_last_tree(expected), abs=50
    )
    # Another seed shows how much the choice of rows alone changes a model.
    other = trainer(objective, 12, seed=1, **settings)(ALL, SETTINGS)
    ours, noise = (
        abs(it.predict(ROWS) - expected.predict(ROWS)).mean() for it in (booster, other)
    )
    assert ours < 1.5 * noise


def test_each_rank_may_have_its_own_seed_and_leave_out_the_parameters():
    def work(share, _):
        params = SETTINGS | {"feature_fraction": 0.5, "random_state": share.start or 0}
        return train(params, ROWS[share], TARGET[share])

    assert_pooled(work)


@SHARES
@pytest.mark.parametrize(
    ("objective", "metrics"),
    [
        (
            "gamma",
            "l1,l2,rmse,quantile,huber,fair,poisson,mape,gamma,gamma_deviance,tweedie",
        ),
        ("binary", "auc,average_precision,binary_logloss,binary_error"),
        ("binary", "auc"),
        ("xentropy", "xentropy,xentlambda,kldiv"),
        ("multiclass", "auc_mu,multi_logloss,multi_error"),
        ("multiclassova", "auc_mu"),
        ("lambdarank", "ndcg,map"),
    ],
)
def test_metrics_are_those_of_the_pooled_rows(objective, metrics, shares):
    def custom(predictions, rows):
        return (
            "spread",
            np.std(predictions.T * rows.get_weight() - rows.get_label()),
            False,
        )

    def work(share, params):
        params = params | objective_settings(objective) | {"metric": metrics}
        rows = data_set(objective, share)
        valid_sets = [rows, data_set(objective, share), data_set(objective, ALL)]
        booster = lightgbm.train(params, rows, 2, valid_sets, feval=custom)
        return {
            (a, b): it
            for a, scores in booster.best_score.items()
            for b, it in scores.items()
        }

    results = in_group(work, shares)
    assert results[0] == results[1] == results[2]
    assert results[0] == pytest.approx(work(ALL, SETTINGS), rel=1e-5)


def test_a_set_of_metrics_has_one_order_on_all_ranks():
    class Backwards(set):
        def __iter__(self):
            return reversed(list(super().__iter__()))

    def work(share, params):
        metrics = (Backwards if share.start else set)(["l1", "huber", "l2"])
        rows = data_set("regression", share)
        booster = lightgbm.train(params | {"metric": metrics}, rows, 1, [rows])
        return list(booster.best_score["training"])

    assert in_group(work) == [["huber", "l1", "l2"]] * 3


def test_early_stopping_decides_as_on_the_pooled_rows():
    noise = np.random.default_rng(1).normal(0, 2, (2, 900))

    def work(share, params):
        rows, held = (
            lightgbm.Dataset(ROWS[share], (TARGET + it)[share]) for it in noise
        )
        return lightgbm.train(params | {"early_stopping_round": 2}, rows, 50, [held])

    assert 1 < assert_pooled(work).best_iteration < 40


@SHARES
@pytest.mark.parametrize("objective", ["regression", "l1"])
def test_cross_validation_pools_the_folds(objective, shares):
    def work(share, params):
        rows = lightgbm.Dataset(ROWS[share], TARGET[share])
        params = params | {"objective": objective, "metric": "l1"}
        return lightgbm.cv(params, rows, 4, nfold=2, stratified=False)["valid l1-mean"]

    results = in_group(work, shares)
    assert results[0] == results[1] == results[2]
    assert results[0] == pytest.approx(work(ALL, SETTINGS), rel=0.08)


@pytest.mark.parametrize(
    "settings",
    [
        {"linear_tree": True},
        {"tree_learner": "serial"},
        {"forcedbins_filename": "bins.json"},
        {"interaction_constraints": [[0, 1], [2, 3, 4]]},
        {"cegb_penalty_feature_lazy": [1] * 5},
        {"cegb_penalty_feature_coupled": [1] * 5},
        {"monotone_constraints_method": "advanced"},
        {"reg_sqrt": True, "objective": "l1"},
    ],
    ids=str,
)
def test_what_lightgbm_cannot_pool_is_refused(settings):
    def work(share, params):
        with raises(allhands.UnsupportedError, [0, 1, 2], f"`{next(iter(settings))}`"):
            train(params | settings, ROWS[share], TARGET[share])

    in_group(work)


def test_positions_are_refused():
    def work(share, params):
        rows = data_set("lambdarank", share, position=CLASSES[share])
        with pytest.raises(allhands.UnsupportedError, match="position bias"):
            lightgbm.train(params | {"objective": "lambdarank"}, rows)

    in_group(work)


def test_a_model_is_refitted_only_outside_the_block():
    def work(share, params):
        booster = trainer("regression")(share, params)
        with pytest.raises(allhands.UnsupportedError, match="`refit`"):
            booster.refit(ROWS[share], TARGET[share])
        return booster

    refitted = in_group(work)[0].refit(ROWS, TARGET + 10, decay_rate=0)
    assert refitted.predict(ROWS).mean() > TARGET.mean() + 1


def test_a_parameter_that_differs_is_named():
    def work(share, params):
        with raises(allhands.MismatchError, [2], "`learning_rate`: rank 0 has '0.3'"):
            trainer("regression", learning_rate=0.3 + (share == UNEVEN[2]))(
                share, params
            )

    in_group(work)


def test_ranks_that_end_with_different_models_get_an_error():
    def work(comm):
        with (
            raises(allhands.MismatchError, [1], "model number 2"),
            network(comm) as params,
        ):
            for rate in 0.1, 0.1 + comm.rank % 2:
                change = lightgbm.reset_parameter(learning_rate=[rate])
                rows = data_set("regression", UNEVEN[comm.rank])
                lightgbm.train(SETTINGS | params, rows, 1, callbacks=[change])

    on_threads(3, work)


def test_a_training_set_that_was_constructed_with_a_reference_has_true_shap_values():
    def work(share, params):
        first = lightgbm.Dataset(ROWS[share], TARGET[share], params=params)
        second = first.create_valid(ROWS[share], -TARGET[share], params=params)
        return lightgbm.train(params, second.construct(), 4)

    assert_pooled(work)
