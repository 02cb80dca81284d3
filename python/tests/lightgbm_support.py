"""A table whose rows differ from rank to rank, and training on it alone and in a group."""

import lightgbm
import numpy as np
from allhands.lightgbm import network
from support import on_threads

SETTINGS = {
    "num_leaves": 6,
    "learning_rate": 0.3,
    "num_threads": 1,
    "force_col_wise": True,
    "verbosity": -1,
    # In a group, LightGBM estimates the number of rows in a leaf, where one process counts them.
    "min_data_in_leaf": 0,
    "min_sum_hessian_in_leaf": 3,
}
_random = np.random.default_rng(0)
ROWS = _random.random((900, 5))
ROWS[:, 2] *= ROWS[:, 2] > 0.9
ROWS[:, 3] = _random.integers(0, 6, 900)
ROWS[::7, 4] = np.nan
TARGET = 3 * ROWS[:, 0] + ROWS[:, 1] + ROWS[:, 2] + ROWS[:, 3] % 2 + _random.random(900)
# The rows are in the order of the target, so that the ranks share no label and few values.
ROWS, TARGET = ROWS[np.argsort(TARGET)], np.sort(TARGET)
WEIGHTS = np.where(np.arange(900) < 30, 1, _random.uniform(0.5, 2, 900))

ALL = slice(None)
UNEVEN = [slice(0, 30), slice(30, 300), slice(300, 900)]
ONE_EMPTY = [slice(0, 0), slice(0, 300), slice(300, 900)]


def in_group(work, shares=UNEVEN):
    """Each rank's result of `work(share, params)`."""

    def rank(comm):
        with network(comm) as params:
            return work(shares[comm.rank], SETTINGS | params)

    return on_threads(len(shares), rank)


def assert_pooled(work, shares=UNEVEN, rows=ROWS, compares_shap=True):
    """Checks that every rank's booster is the one that `work` trains on all the rows."""
    expected, boosters = work(ALL, SETTINGS), in_group(work, shares)
    assert len({it.model_to_string() for it in boosters}) == 1
    assert np.ptp(expected.predict(rows), axis=0).max() > 0.1
    np.testing.assert_allclose(
        boosters[0].predict(rows), expected.predict(rows), 1e-5, 1e-5
    )
    # SHAP values depend on the number of rows in each node.
    if compares_shap:
        ours, theirs = (
            it.predict(rows, pred_contrib=True) for it in (boosters[0], expected)
        )
        np.testing.assert_allclose(ours, theirs, 1e-4, 1e-4)
    return boosters[0]


def train(params, rows, labels, rounds=4, **fields):
    return lightgbm.train(params, lightgbm.Dataset(rows, labels, **fields), rounds)
