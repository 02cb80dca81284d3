import pickle
from concurrent.futures import ThreadPoolExecutor

import allhands
import numpy as np
import pytest
from support import PATIENCE, on_threads, raises


def between_hosts(size, work):
    def rank(number):
        place = {
            "coordinator": coordinator.address,
            "rank": number,
            "host": f"host-{number}",
        }
        with allhands.join(**place, call_timeout=PATIENCE) as comm:
            return work(comm)

    with allhands.Coordinator(size) as coordinator, ThreadPoolExecutor(size) as pool:
        return list(pool.map(rank, range(size)))


@pytest.mark.parametrize(
    ("name", "bound"), [("bf16", 0.003), ("int8", 0.01), ("int4", 0.16)]
)
def test_a_compressed_average_is_close_and_a_pickled_compressor_goes_on_alike(
    name, bound
):
    terms = np.random.default_rng(1).normal(size=(3, 100, 77)).astype(np.float32)

    def work(comm):
        def average(compressor):
            return comm.all_reduce(
                terms[comm.rank].copy(), "average", compression=compressor
            )

        compressor = allhands.Compressor(name)
        first, copy = average(compressor), pickle.loads(pickle.dumps(compressor))
        second, twin = average(compressor), pickle.loads(pickle.dumps(copy))
        assert np.array_equal(average(twin), second)
        started = comm.start_all_reduce(
            terms[comm.rank].copy(), "average", compression=copy
        )
        assert np.array_equal(started.result(), second) and not np.array_equal(
            first, second
        )
        return first

    first, *others = between_hosts(3, work)
    assert all(np.array_equal(first, theirs) for theirs in others)
    exact = terms.mean(axis=0)
    assert bound / 3 < np.linalg.norm(first - exact) / np.linalg.norm(exact) < bound


@pytest.mark.parametrize(
    ("array", "op", "compression", "text"),
    [
        (np.ones(2), "sum", allhands.Compressor("int8"), "of float32"),
        (np.ones(2, np.complex64), "sum", allhands.Compressor("int8"), "of float32"),
        (np.ones(2, np.float32), "max", allhands.Compressor("int8"), "only a sum"),
        ([1.0], "sum", allhands.Compressor("int8"), "a NumPy array is needed"),
        (np.ones(2, np.float32), "sum", "int8", "must be an allhands.Compressor"),
    ],
)
def test_what_cannot_be_compressed_is_refused(array, op, compression, text):
    def work(comm):
        with raises(allhands.InvalidInputError, [0], text):
            comm.all_reduce(array, op, compression=compression)

    on_threads(1, work)


def test_an_unknown_compression_or_stored_format_is_named():
    with raises(allhands.InvalidInputError, [], "one of bf16, int8, int4, not 'fp8'"):
        allhands.Compressor("fp8")
    with raises(allhands.InvalidInputError, [], "has format 2"):
        allhands.Compressor("int8").__setstate__({"format": 2})
