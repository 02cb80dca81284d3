"""The `start_*` forms of the collectives."""

import threading

import allhands
import numpy as np
import pytest
from numpy.testing import assert_equal
from support import PATIENCE, on_threads, raises

ARGUMENTS = {
    "all_reduce": ["sum"],
    "reduce": ["sum", 1],
    "reduce_scatter": [],
    "scan": [],
    "exclusive_scan": [],
    "broadcast": [2],
    "all_gather": [],
    "all_gather_v": [],
    "gather": [1],
    "gather_v": [1],
    "scatter": [2],
    "scatter_v": [[1, 0, 5], 2],
    "all_to_all": [],
    "all_to_all_v": [[1, 0, 5]],
}


@pytest.mark.parametrize("dtype", [np.int16, np.complex64])
def test_started_calls_give_what_blocking_ones_do_and_keep_their_turn(dtype):
    def work(comm):
        def ours():
            return np.arange(12).reshape(6, 2).astype(dtype) * (comm.rank + 1)

        started = [
            getattr(comm, f"start_{it}")(ours(), *rest)
            for it, rest in ARGUMENTS.items()
        ]
        out = np.zeros((18, 2), dtype)
        into, barrier = comm.start_all_gather(ours(), out=out), comm.start_barrier()
        expected = [getattr(comm, it)(ours(), *rest) for it, rest in ARGUMENTS.items()]
        for _ in range(2):
            assert_equal([it.result() for it in started], expected)
        assert into.result() is out and barrier.result() is None
        assert_equal(out, comm.all_gather(ours()))

    on_threads(3, work)


def test_a_started_call_finishes_while_its_rank_does_something_else():
    others_have_the_sum = threading.Event()

    def work(comm):
        values = np.ones(3_000_000, np.float32)
        if comm.rank == 0:
            pending = comm.start_all_reduce(values)
            assert others_have_the_sum.wait(PATIENCE)
            assert pending.result() is values
        else:
            comm.all_reduce(values)
            others_have_the_sum.set()
        assert (values == 2).all()

    on_threads(2, work)


def test_an_array_is_off_limits_until_its_call_ends():
    may_call = threading.Event()

    def work(comm):
        values = np.ones(4)
        if comm.rank == 1:
            assert may_call.wait(PATIENCE)
            return comm.all_reduce(values)
        pending = comm.start_all_reduce(values)
        assert not pending.wait(0.01)
        with raises(allhands.InvalidInputError, [], "or of an unfinished call"):
            comm.start_send(values[2:], 1)
        may_call.set()
        assert pending.wait()
        comm.start_send(values, 0).wait()

    on_threads(2, work)


def test_a_mismatch_is_raised_by_the_wait_and_names_the_line_that_started():
    def work(comm):
        pending = comm.start_all_reduce(np.ones(1 + comm.rank))
        for wait in pending.wait, pending.result:
            with pytest.raises(allhands.MismatchError, match="test_background.py"):
                wait()

    on_threads(2, work)
