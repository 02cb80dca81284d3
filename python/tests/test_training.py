"""The sampler, and training with NumPy on ranks that are threads."""

import json
import pickle
import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import allhands
import numpy as np
import pytest
from allhands import Communicator, Sampler, Training
from federated_support import job
from support import on_threads, raises

INPUTS = np.random.default_rng(0).normal(size=(23, 4))
# Sorted, so that the mean over a part of a batch is far from the mean over all of it.
TARGETS = np.sort(INPUTS @ [1, 2, 3, 4])
STEPS = 12


def new_model(rank=0):
    return {"weights": np.full(4, float(rank)), "velocity": np.zeros(4), "updates": 0}


def new_sampler(**options):
    """Its last batch has two samples, so some ranks get none."""
    return Sampler(len(INPUTS), 7, seed=5, **options)


def gradient(model, rows):
    return (
        INPUTS[rows].T @ (INPUTS[rows] @ model["weights"] - TARGETS[rows]) / len(rows)
    )


def update(model, gradient):
    model["updates"] += 1
    model["velocity"] = 0.9 * model["velocity"] + gradient
    model["weights"] -= 0.1 / model["updates"] * model["velocity"]


def assert_is_as_in_one_process(model, steps=STEPS):
    expected, sampler = new_model(), new_sampler()
    for _ in range(steps):
        update(expected, gradient(expected, sampler.share(0, 1)[0].indices))
        sampler.advance()
    assert model["updates"] == steps and type(model["updates"]) is int
    np.testing.assert_allclose(model["weights"], expected["weights"], rtol=1e-12)


def train(comm, steps=STEPS, sampler=None, after_step=None, successor=0, **options):
    """Only rank 0 and the rank `successor` start from the right weights."""
    model = new_model(comm.rank * (comm.rank != successor))
    training = Training(comm, model, sampler or new_sampler(), **options)
    training.run(gradient, update, steps=steps, after_step=after_step)
    return model


def take_one_step(result, update=None):
    with allhands.join() as comm:
        Training(comm, {}).run(lambda *_: result, update, steps=1)


def test_a_saved_sampler_goes_on_with_the_samples_that_rust_gives():
    saved = {
        "format": 1,
        "samples": 1000,
        "batch_size": 6,
        "seed": 7,
        "shuffle": True,
        "drop_last": False,
        "micro_batch_size": None,
        "largest_group": 3,
        "step": 400,
    }
    sampler = Sampler(1000, 6, seed=7)
    sampler.load_state_dict(saved)
    sampler = pickle.loads(pickle.dumps(sampler))
    assert (sampler.state_dict(), sampler.step, sampler.epoch) == (saved, 400, 2)
    assert [index for it in sampler.share(0, 1) for index in it.indices] == [
        180,
        721,
        378,
        947,
        690,
        936,
    ]
    with raises(allhands.MismatchError, [], "batches of 8 with seed 7 cannot go on"):
        Sampler(1000, 8, seed=7).load_state_dict(saved)
    with raises(allhands.InvalidInputError, [], "format 2"):
        sampler.load_state_dict(saved | {"format": 2})


@pytest.mark.parametrize(
    ("make", "text"),
    [
        (lambda: Sampler(0, 1), "samples must be a whole number from 1"),
        (lambda: Sampler(INPUTS, 1), "samples must be a whole number"),
        (lambda: Sampler(5, 1.5), "batch_size must be"),
        (lambda: Sampler(5, 1, seed=-1), "seed must be"),
        (lambda: Sampler(5, 6, drop_last=True), "leaves nothing"),
        (lambda: Sampler(5, 1).share(2, 2), "rank must be a whole number from 0 to 1"),
        (lambda: Training(None, {"a": [1.0]}), "but 'a' is [1.0]"),
        (lambda: Training(None, {}, range(5)), "must be an allhands.Sampler"),
        (lambda: Training(None, {}, checkpoint_every=5), "needs a folder"),
        (lambda: take_one_step((1.0, 0.5)), "cannot be a tuple"),
        (lambda: take_one_step(allhands.Mean(1.0, -1)), "count of a Mean"),
        (lambda: take_one_step(None), "but it is None"),
        (lambda: take_one_step(1.0, lambda _, it: it), "change the model in place"),
        (lambda: take_one_step(1.0, lambda *_: {"a": "b"}), "but 'a' is 'b'"),
        (lambda: Training(None, {}).run(gradient, update), "either steps or epochs"),
        (lambda: Training(None, {}).run(gradient, update, epochs=1), "give steps"),
    ],
)
def test_a_bad_argument_is_named(make, text):
    with raises(allhands.InvalidInputError, [], text):
        make()


@pytest.mark.parametrize(("size", "micro_batch_size"), [(1, 2), (3, None), (4, 3)])
def test_uneven_shares_give_the_model_of_one_process(size, micro_batch_size):
    def work(comm):
        return train(comm, sampler=new_sampler(micro_batch_size=micro_batch_size))

    models = on_threads(size, work)
    assert_is_as_in_one_process(models[0])
    assert len({it["weights"].tobytes() for it in models}) == 1


def test_ranks_with_their_own_data_count_by_its_size_in_any_order_of_names():
    def work(comm):
        rows, model = INPUTS[[slice(20), slice(20, None), slice(0)][comm.rank]], {}
        mean = rows.mean(0) if len(rows) else np.full(4, np.nan)
        named = [("mean", mean), ("half", mean.astype(np.float16)), ("one", 1)]
        ours = dict(named[:: (-1) ** comm.rank])
        Training(comm, model).run(
            lambda *_: allhands.Mean(ours, len(rows)), dict.update, steps=1
        )
        return model

    for model in on_threads(3, work):
        np.testing.assert_allclose(model["mean"], INPUTS.mean(0))
        np.testing.assert_allclose(model["half"], INPUTS.mean(0), atol=1e-3)
        assert model["one"] == 1


class Death(Exception):
    pass


@pytest.fixture
def faults(monkeypatch):
    """Lets a thread plan faults for its collectives, which strike once the call has succeeded."""
    local = threading.local()

    def faulty(call):
        def method(comm, *arguments, **options):
            result = call(comm, *arguments, **options)
            if fault := next(local.plan, None):
                comm.abort("a planned fault")
                raise fault("a planned fault")
            return result

        return method

    for name in "all_reduce", "broadcast", "all_gather_value", "broadcast_value":
        monkeypatch.setattr(Communicator, name, faulty(getattr(Communicator, name)))
    return local


def test_each_step_is_applied_once_wherever_calls_fail(faults):
    def after_step(training):
        total = training.comm.all_reduce(np.ones(1), "average")
        training.model["checks"] = training.model.get("checks", 0) + total[0]

    def work(comm, seed):
        draw = random.Random(4 * seed + comm.rank)
        # Faults this close together also strike while state is being copied.
        plan = [None] * draw.randrange(7, 37) + [allhands.AbortedError]
        draw.shuffle(plan)
        faults.plan = iter(plan + [Death] * (comm.rank == seed % 5))
        with suppress(Death):
            # If rank 0 dies before it has sent its weights, the training starts from rank 1's.
            return train(comm, after_step=after_step, successor=int(seed % 5 == 0))

    def check(seed):
        models = list(filter(None, on_threads(4, lambda comm: work(comm, seed))))
        assert len(models) >= 3, seed
        for model in models:
            assert_is_as_in_one_process(model)
            assert model["checks"] == STEPS, seed

    # A recovery mostly waits, so several seeds run at once.
    with ThreadPoolExecutor(10) as pool:
        list(pool.map(check, range(40)))


def test_a_fault_that_returns_in_every_group_ends_the_training(faults):
    def work(comm):
        faults.plan = iter(lambda: allhands.TimeoutError, None)
        with pytest.raises(allhands.TimeoutError, match="in spite of many recoveries"):
            train(comm)

    on_threads(1, work)


def test_a_collective_that_fails_in_an_update_is_not_recovered_from():
    def work(comm):
        def bad_update(*_):
            comm.abort("a planned fault")
            comm.barrier()

        with raises(allhands.InvalidInputError, [], "in the middle of an update"):
            Training(comm, {}).run(lambda *_: 1.0, bad_update, steps=1)

    on_threads(1, work)


def test_ranks_that_differ_get_a_mismatch():
    def work(comm):
        with raises(allhands.MismatchError, [1], "rank 1 runs 13 steps on 23 shuffled"):
            train(comm, STEPS + comm.rank)
        ours = {"a": np.ones(2), "b": np.ones((3, 2) if comm.rank else (2, 3))}
        with raises(
            allhands.MismatchError, [1], "'b', rank 0 has float64 of shape (2, 3)"
        ):
            Training(comm, {}).run(lambda *_: ours, update, steps=1)
        with raises(allhands.MismatchError, [1], "drifted apart by step 1"):
            Training(comm, {}).run(lambda *_: 1.0, lambda *_: {"a": comm.rank}, steps=9)

    on_threads(2, work)


@pytest.mark.parametrize("odd", [0, 2])
def test_the_rank_whose_model_drifts_is_named(odd):
    def change(comm, by):
        ours = {
            "a": 1 + np.where(comm.rank == odd, by, 0),
            "b": np.array([np.nan, -np.inf]),
        }
        Training(comm, {}).run(lambda *_: 1.0, lambda *_: ours, steps=1)

    def work(comm):
        places = np.arange(4096)
        change(comm, np.full(4096, 1e-5))
        # The first change cancels in a sum, the second misses the sample, and NaN fails every comparison.
        for by in (
            (-1.0) ** places / 100,
            (places == 1) * 10.0,
            np.where(places == 1, np.nan, 0),
        ):
            with raises(allhands.MismatchError, [odd], "apart by step 1: 'a' differs"):
                change(comm, by)

    on_threads(3, work)


def test_a_number_that_has_become_an_array_is_resumed(tmp_path):
    def work(comm, steps):
        model = new_model() | {"velocity": 0.0}
        training = Training(comm, model, new_sampler(), checkpoints=tmp_path)
        training.run(gradient, update, steps=steps)
        assert_is_as_in_one_process(model, steps)

    on_threads(1, lambda comm: work(comm, 5))
    on_threads(2, lambda comm: work(comm, STEPS))


@pytest.mark.parametrize("is_alike", [True, False])
def test_a_newcomer_takes_the_state_or_else_fails_alone(is_alike):
    def member(rank):
        def after_step(training):
            if training.step == 3 and rank == 0:
                has_started.set()
            while training.step == 3 and not training.comm.newcomers():
                time.sleep(0.05)

        if rank == 2:
            has_started.wait()
        with allhands.join(coordinator=coordinator.address, rank=rank % 2) as comm:
            if rank == 2:
                return train(comm, STEPS if is_alike else 99)
            return train(comm, after_step=after_step)

    has_started = threading.Event()
    with allhands.Coordinator(2) as coordinator, ThreadPoolExecutor(3) as pool:
        *members, newcomer = [pool.submit(member, rank) for rank in range(3)]
        for it in members + [newcomer] * is_alike:
            assert_is_as_in_one_process(it.result())
        assert is_alike or isinstance(newcomer.exception(), allhands.MismatchError)


def test_a_job_that_has_ended_resumes_on_other_ranks(tmp_path):
    def stop_early(training):
        if training.step == 7:
            training.stop()

    options = {"checkpoints": tmp_path, "checkpoint_every": 2}
    first = on_threads(3, lambda comm: train(comm, after_step=stop_early, **options))
    assert_is_as_in_one_process(first[2], 7)
    assert sorted(it.name for it in tmp_path.iterdir()) == ["step-6", "step-7"]
    # A killed writer leaves the first, and the second is not ours.
    for name in "step-8.partial-ab", "step-1.best":
        (tmp_path / name).mkdir()
    steps = []

    def work(comm):
        return train(comm, after_step=lambda it: steps.append(it.step), **options)

    assert_is_as_in_one_process(on_threads(2, work)[1])
    assert min(steps) == 8
    names = sorted(it.name for it in tmp_path.iterdir())
    assert names == ["step-1.best", "step-10", "step-12"]
    with raises(
        allhands.InvalidInputError, [], "past the end of a training of 5 steps"
    ):
        on_threads(1, lambda comm: train(comm, 5, **options))


def test_the_survivors_save_the_result_even_if_they_cannot_recover(
    tmp_path, monkeypatch
):
    def cannot_recover(_):
        raise allhands.JoinError("too few are left")

    def die(*_):
        has_died.set()
        raise Death

    def work(comm):
        training = Training(
            comm, model := new_model(), new_sampler(), checkpoints=tmp_path
        )
        gather = training._gather

        def gather_unless_last(value):
            # Every rank has then passed the collective before the checkpoint.
            if training._is_finished:
                has_died.wait()
                raise allhands.RankLostError("rank 0 was lost")
            return gather(value)

        training._gather = gather_unless_last
        if comm.rank == 0:
            training._write = die
        with suppress(Death):
            training.run(gradient, update, steps=STEPS)
        return model

    has_died = threading.Event()
    monkeypatch.setattr(Communicator, "recover", cannot_recover)
    on_threads(3, work)
    with np.load(tmp_path / f"step-{STEPS}/model.npz") as saved:
        assert_is_as_in_one_process(
            {"weights": saved["arr_0"], "updates": int(saved["arr_2"])}
        )


def test_no_rank_starts_afresh_if_the_only_checkpoint_is_damaged(tmp_path):
    def work(comm):
        with pytest.raises(allhands.InvalidInputError, match="cannot read .*progress"):
            train(comm, checkpoints=tmp_path / str(comm.rank))

    (tmp_path / "1/step-5").mkdir(parents=True)
    on_threads(3, work)


def test_no_rank_starts_afresh_if_the_only_checkpoint_is_lost(tmp_path):
    def die(_):
        for _ in range(2):
            have_asked.acquire()
        raise SystemExit

    def work(comm):
        folder = tmp_path / str(comm.rank)
        training = Training(comm, new_model(), new_sampler(), checkpoints=folder)
        start_from, training._read = training._start_from, die
        training._start_from = lambda *it: have_asked.release() or start_from(*it)
        if comm.rank == 1:
            training._start_from = start_from
        with pytest.raises((SystemExit, allhands.InvalidInputError)) as caught:
            training.run(gradient, update, steps=STEPS)
        return str(caught.value)

    have_asked = threading.Semaphore(0)
    on_threads(1, lambda comm: train(comm, 5, checkpoints=tmp_path / "1"))
    errors = on_threads(3, lambda comm: (work(comm), comm.abort("it is done"))[0])
    assert all("checkpoint of step 5 was lost" in it for it in errors[::2]), errors


def test_a_checkpoint_in_format_1_opens_and_others_are_refused(tmp_path):
    (folder := tmp_path / "step-2").mkdir()
    np.savez(folder / "model.npz", [1.0, 2.0], 2, names=["weights", "updates"])
    sampler = Sampler(1, 1).state_dict() | {"step": 2}
    progress = {"sampler": sampler, "has_ended_step": True, "results": {}}
    saved = {"format": 1, "kind": "allhands.Training", "progress": progress}

    def resume(changes, size=2, sampler=None):
        (folder / "progress.json").write_text(json.dumps(saved | changes))
        model = {"weights": np.zeros(size), "updates": 0}
        with allhands.join() as comm:
            training = Training(comm, model, sampler, checkpoints=tmp_path)
            training.run(gradient, update, steps=2)
        return model["weights"].tolist(), model["updates"]

    assert resume({}) == ([1, 2], 2)
    with raises(allhands.InvalidInputError, [], "in format 2"):
        resume({"format": 2})
    with raises(allhands.InvalidInputError, [], "says that it is of step 1"):
        resume({"progress": progress | {"sampler": sampler | {"step": 1}}})
    with raises(allhands.MismatchError, [0], "but the checkpoint has (2,)"):
        resume({}, size=3)
    with raises(allhands.MismatchError, [], "cannot go on from a sampler of 1 "):
        resume({}, sampler=new_sampler())


def test_a_party_does_not_send_the_same_gradient_again_after_a_dropout(tmp_path):
    def party(rank):
        def same_gradient(model, _):
            if (rank, model["steps"]) == (2, 1):
                raise Death
            return np.full(3, rank + model["steps"] / 2)

        def count(model, _):
            model["steps"] += 1

        with allhands.join(**ours.settings(rank)) as comm:
            Training(comm, {"steps": 0}).run(same_gradient, count, steps=3)

    with job(tmp_path) as ours, ThreadPoolExecutor(3) as pool:
        errors = [it.exception() for it in [pool.submit(party, it) for it in range(3)]]
    assert all("same as before the failure" in str(it) for it in errors[:2]), errors
