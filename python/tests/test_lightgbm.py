"""Stock LightGBM over a group. `benches/compare/run boosting` sets it beside LightGBM's own sockets."""

import os
import re
import signal
import sys
import threading
import time
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import allhands
import lightgbm
import numpy as np
import pytest
from allhands.lightgbm import network
from lightgbm.basic import LightGBMError
from support import COMMAND, PATIENCE, on_threads, raises, run, script

DIGITS = Path(__file__).parents[2] / "examples/data/digits.csv"
TABLE = np.loadtxt(DIGITS, delimiter=",", skiprows=1)
HELD_OUT, TRAINING = TABLE[::5], np.delete(TABLE, np.s_[::5], axis=0)
SETTINGS = {
    "objective": "binary",
    "num_leaves": 8,
    "learning_rate": 0.3,
    "num_threads": 1,
    "force_col_wise": True,
    "verbosity": -1,
}


def data_set(table):
    return lightgbm.Dataset(table[:, :-1], table[:, -1] >= 5)


def train(table, params, rounds=15, **options):
    settings = {**SETTINGS, "tree_learner": "data", **params}
    return lightgbm.train(settings, data_set(table), rounds, **options)


def accuracy(booster):
    return np.mean((booster.predict(HELD_OUT[:, :-1]) > 0.5) == (HELD_OUT[:, -1] >= 5))


@pytest.mark.parametrize(
    "settings",
    [
        {"tree_learner": "data"},
        {"tree_learner": "voting"},
        {"use_quantized_grad": True, "num_grad_quant_bins": 16},
    ],
    ids=str,
)
def test_every_rank_gets_the_model_of_all_the_rows(settings):
    def work(comm):
        with network(comm) as params:
            return train(TRAINING[comm.rank :: 3], settings | params)

    boosters = on_threads(3, work)
    models = {booster.model_to_string() for booster in boosters}
    assert len(models) == 1
    leaf_counts = re.search("leaf_count=(.*)", models.pop())[1].split()
    assert sum(map(int, leaf_counts)) == len(TRAINING)
    assert accuracy(boosters[0]) > max(0.9, accuracy(train(TRAINING, {})) - 0.02)


def test_lightgbm_still_has_its_feature_learner_only_in_its_own_command():
    def work(comm):
        with (
            network(comm) as params,
            pytest.raises(LightGBMError, match="feature parallel"),
        ):
            train(TRAINING, params | {"tree_learner": "feature"})

    on_threads(2, work)


def test_a_rank_alone_trains_as_usual():
    with allhands.join() as comm, network(comm) as params:
        assert accuracy(train(TRAINING, params)) == accuracy(train(TRAINING, {}))


def test_a_killed_rank_is_named_and_the_survivors_train_again(tmp_path):
    def program():
        # LightGBM would import these if it could, which takes seconds.
        sys.modules |= dict.fromkeys(["dask", "pandas", "sklearn"])
        import lightgbm

        def train(comm):
            def die(progress):
                if (comm.rank, comm.world_size, progress.iteration) == (1, 3, 2):
                    os.kill(os.getpid(), signal.SIGKILL)

            rows = np.random.default_rng(comm.rank).random((500, 4))
            settings = {"tree_learner": "data", "num_threads": 1, "verbosity": -1}
            with allhands.lightgbm.network(comm) as params:
                data = lightgbm.Dataset(rows, rows.sum(axis=1))
                return lightgbm.train(settings | params, data, 5, callbacks=[die])

        with allhands.join() as comm:
            try:
                train(comm)
            except allhands.RankLostError as error:
                comm = comm.recover()
                models = comm.all_gather_value(train(comm).model_to_string())
                print(f"lost {error.ranks}, then {len(set(models))} model")

    command = ["run", "-n", 3, "--min-ranks", 2, "--", sys.executable]
    output = run(*COMMAND, *command, script(tmp_path, program))
    assert output.count("lost [1], then 1 model") == 2, output


def test_a_failure_leaves_only_whole_trees_and_cannot_be_swallowed():
    def work(comm):
        with raises(allhands.AbortedError, [1], "disk full"), network(comm) as params:
            settings = {**SETTINGS, "tree_learner": "data", **params}
            booster = lightgbm.Booster(settings, data_set(TRAINING[comm.rank :: 2]))
            booster.update()
            before = booster.model_to_string()
            comm.barrier()
            if comm.rank == 1:
                comm.abort("disk full")
            with pytest.raises(LightGBMError, match="rank 1.*disk full"):
                booster.update()
        assert booster.model_to_string() == before

    on_threads(2, work)


def test_an_exception_in_the_block_aborts_the_group():
    def work(comm):
        kind = ZeroDivisionError if comm.rank else allhands.AbortedError
        with pytest.raises(kind, match="by zero"), network(comm) as params:
            train(TRAINING, params, callbacks=[lambda _: 1 / (1 - comm.rank)])

    on_threads(2, work)


def stop(_):
    raise lightgbm.callback.EarlyStopException(0, [])


@pytest.mark.parametrize(
    ("callback", "text"),
    [
        (stop, "all_reduce"),
        (lightgbm.reset_parameter(feature_fraction=[0.5, 0.5]), "all_to_all"),
    ],
)
def test_ranks_that_train_differently_get_no_model(callback, text):
    def work(comm):
        with pytest.raises(allhands.MismatchError, match=text), network(comm) as params:
            train(TRAINING, params, 2, callbacks=[callback] * comm.rank)

    on_threads(2, work)


def test_the_network_is_that_of_one_block_and_one_thread():
    def work(comm):
        with network(comm) as params, ThreadPoolExecutor(1) as pool:
            with raises(allhands.InvalidInputError, [], "already"), network(comm):
                pass
            with raises(allhands.UnsupportedError, [], "not in the block"):
                pool.submit(train, TRAINING, params).result()
            pool.submit(train, TRAINING, {}).result()
            assert comm.stats().calls == 0
            booster = train(TRAINING, params, 1, keep_training_booster=True)
        with pytest.raises(LightGBMError, match="initialize the network"):
            booster.update()

    on_threads(2, work)


def test_a_worker_process_cannot_train_on_one_ranks_rows():
    def work(comm):
        with network(comm) as params:
            return params

    program = (
        "import lightgbm, numpy\n"
        "rows = lightgbm.Dataset(numpy.eye(40), numpy.arange(40))\n"
        f"lightgbm.train({on_threads(2, work)[0]}, rows)"
    )
    assert "machines parameter" in run(sys.executable, "-c", program, status=1)


def test_bins_that_were_found_before_the_block_are_not_used():
    def work(comm):
        early = data_set(TRAINING[comm.rank :: 2]).construct()
        with (
            pytest.raises(
                (LightGBMError, allhands.AbortedError),
                match="pre_partition",
            ),
            network(comm) as params,
        ):
            lightgbm.train({**SETTINGS, "tree_learner": "data", **params}, early)

    on_threads(2, work)


def test_a_signal_handlers_exception_ends_a_wait_inside_lightgbm():
    def interrupt(*_):
        raise KeyboardInterrupt

    def interrupt_once_waiting():
        text = "interrupted by KeyboardInterrupt"
        with raises(allhands.AbortedError, [0], text), network(other) as params:
            train(TRAINING, params, 1, keep_training_booster=True)
            earlier_calls = calls_so_far.result(PATIENCE)
            while comm.stats().recent_calls == earlier_calls:
                time.sleep(0.01)
            signal.pthread_kill(threading.main_thread().ident, signal.SIGUSR1)
            has_stopped.wait(PATIENCE)

    comm, other = allhands.in_memory(2)
    calls_so_far, has_stopped = Future(), threading.Event()
    earlier = signal.signal(signal.SIGUSR1, interrupt)
    with ThreadPoolExecutor(1) as pool:
        other_rank = pool.submit(interrupt_once_waiting)
        with pytest.raises(KeyboardInterrupt), network(comm) as params:
            booster = train(TRAINING, params, 1, keep_training_booster=True)
            # After the first round, only LightGBM itself makes calls.
            calls_so_far.set_result(comm.stats().recent_calls)
            booster.update()
        has_stopped.set()
    signal.signal(signal.SIGUSR1, earlier)
    other_rank.result()
