import functools
import operator
import threading
import tracemalloc

import allhands
import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_array_equal
from support import on_threads, raises

INTEGERS = [np.dtype(f"{kind}{size}") for kind in "iu" for size in (1, 2, 4, 8)]
FLOATS = [*map(np.dtype, ["f2", "f4", "f8", ml_dtypes.bfloat16])]
ARITHMETIC = {
    "sum": np.add,
    "product": np.multiply,
    "min": np.minimum,
    "max": np.maximum,
}
BITWISE = {
    "bit_and": np.bitwise_and,
    "bit_or": np.bitwise_or,
    "bit_xor": np.bitwise_xor,
}
OPS_BY_DTYPE = {
    **dict.fromkeys([*INTEGERS, np.dtype(bool)], ARITHMETIC | BITWISE),
    **dict.fromkeys(FLOATS, ARITHMETIC),
    **{np.dtype(name): {"sum": np.add} for name in ("c8", "c16")},
}


def sample(rank, dtype, shape=(6, 5)):
    """Small whole numbers, whose sums and products are exact in any order."""
    real, imaginary = np.random.default_rng(rank).integers(-3, 4, (2, *shape))
    return np.asarray(real + 1j * imaginary if dtype.kind == "c" else real).astype(
        dtype
    )


def same(actual, expected):
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    assert_array_equal(actual, expected)


@pytest.mark.parametrize("dtype", OPS_BY_DTYPE, ids=str)
def test_every_call_agrees_with_numpy(dtype):
    samples = [sample(rank, dtype) for rank in range(3)]
    everything = np.concatenate(samples)

    def work(comm):
        rank, ours = comm.rank, samples[comm.rank]
        for op, function in OPS_BY_DTYPE[dtype].items():
            total, array = functools.reduce(function, samples), ours.copy()
            assert comm.all_reduce(array, op) is array
            same(array, total)
            same(comm.reduce(ours.copy(), op, root=1), total if rank == 1 else ours)
            same(comm.reduce_scatter(ours, op), np.split(total, 3)[rank])
            same(
                comm.scan(ours.copy(), op),
                functools.reduce(function, samples[: rank + 1]),
            )
            before = comm.exclusive_scan(ours.copy(), op)
            same(
                function(before, ours), functools.reduce(function, samples[: rank + 1])
            )
            assert dtype != bool or before.view(np.uint8).max() <= 1
        same(comm.broadcast(ours.copy(), 2), samples[2])
        uneven = np.split(everything, [5, 5])
        same(
            comm.scatter_v(everything if rank == 1 else ours[:0], [5, 0, 13], 1),
            uneven[rank],
        )
        parts = comm.gather_v(uneven[rank], 2)
        assert (parts is None) == (rank != 2)
        for part, expected in zip(parts or uneven, uneven, strict=True):
            same(part, expected)
        same(comm.all_gather(ours), everything)
        same(comm.all_gather(ours, out=np.zeros((3, 6, 5), dtype)), np.stack(samples))
        for sender, part in enumerate(comm.all_gather_v(ours[:rank])):
            same(part, samples[sender][:sender])
        gathered = comm.gather(ours, root=1)
        assert (gathered is None) == (rank != 1)
        if rank == 1:
            same(gathered, everything)
        same(
            comm.scatter(ours if rank == 2 else ours[:0], 2),
            np.split(samples[2], 3)[rank],
        )
        same(
            comm.all_to_all(ours),
            np.concatenate([np.split(it, 3)[rank] for it in samples]),
        )
        parts = comm.all_to_all_v(ours, [1, 0, 5])
        for part, theirs in zip(parts, samples, strict=True):
            same(part, np.split(theirs, [1, 1])[rank])
        comm.send(ours, (rank + 1) % 3, tag=7)
        same(
            comm.receive(np.zeros_like(ours), (rank - 1) % 3, tag=7), samples[rank - 1]
        )
        comm.barrier()

    on_threads(3, work)


def test_alone_a_rank_is_a_group_of_one():
    with allhands.join() as comm:
        assert (comm.rank, comm.local_rank, comm.world_size) == (0, 0, 1)
        assert not comm.is_distributed
        same(comm.all_reduce(np.arange(3.0)), np.arange(3.0))


def test_empty_arrays_and_scalars():
    def work(comm):
        same(comm.all_reduce(np.empty((0, 3))), np.empty((0, 3)))
        same(comm.all_gather(np.empty((0, 3))), np.empty((0, 3)))
        same(comm.all_gather(np.empty((2, 0))), np.empty((4, 0)))
        same(comm.all_gather_v(np.empty((comm.rank, 0)))[1], np.empty((1, 0)))
        same(comm.all_reduce(np.array(1.5)), np.array(3.0))
        same(comm.all_gather(np.array(comm.rank)), np.arange(2))

    on_threads(2, work)


@pytest.mark.parametrize(
    "parts",
    [
        [np.array([]), np.arange(6.0).reshape(2, 3)],
        np.hsplit(np.arange(12.0).reshape(2, 6), [2]),
        np.hsplit(np.arange(12.0).reshape(2, 6) * 1j, [6]),
        [np.arange(12).reshape(2, 2, 3), np.arange(12).reshape(2, 3, 2)],
        [np.array([True, False]), np.array([7, 8], np.uint8)],
        [np.array([1 + 2j, 3j]), np.array([4.0, 5.0])],
    ],
)
def test_uneven_parts_keep_the_shape_and_dtype_that_their_sender_gave(parts):
    def work(comm):
        ours = parts[comm.rank]
        for name, arguments in [
            ("all_gather_v", []),
            ("gather_v", [0]),
            ("all_to_all_v", [[len(ours), 0]]),
        ]:
            started = getattr(comm, f"start_{name}")(ours, *arguments)
            for got in getattr(comm, name)(ours, *arguments), started.result():
                if comm.rank == 0:
                    for part, expected in zip(got, parts, strict=True):
                        same(part, expected)

    on_threads(2, work)


def test_a_flat_array_is_cut_as_by_array_split():
    def work(comm):
        part = np.array_split(np.arange(7), 3)[comm.rank]
        same(comm.scatter(np.arange(7)), part)
        same(comm.reduce_scatter(np.arange(7)), 3 * part)

    on_threads(3, work)


def test_a_view_is_reduced_where_it_is_and_without_a_copy():
    arrays = [np.ones((3, 1_000_000), np.float32) for _ in range(2)]
    # Once both threads have started, which itself takes memory. Free-threaded Python
    # crashes if two threads start tracing at once.
    tracing = threading.Barrier(2, action=tracemalloc.start)

    def work(comm):
        tracing.wait()
        comm.all_reduce(arrays[comm.rank][1])
        return tracemalloc.get_traced_memory()[1]

    peak = max(on_threads(2, work))
    tracemalloc.stop()
    assert peak < arrays[0][1].nbytes / 10
    for array in arrays:
        assert_array_equal([array.min(axis=1), array.max(axis=1)], [[1, 2, 1]] * 2)


def test_a_call_that_only_reads_takes_a_read_only_array():
    frozen = np.frombuffer(b"ab", np.uint8)
    gathered = on_threads(2, lambda comm: comm.all_gather(frozen).tobytes())
    assert gathered == [b"abab"] * 2


@pytest.mark.parametrize("length", [6, 3 << 20])
def test_every_rank_that_only_reads_may_pass_a_read_only_array(length):
    frozen = np.frombuffer(b"\1" * length, np.uint8)

    def work(comm):
        is_root = comm.rank == 1
        assert comm.broadcast(frozen if is_root else np.zeros_like(frozen), 1).all()
        sums = comm.reduce(frozen.copy() if is_root else frozen, root=1)
        assert (sums == (3 if is_root else 1)).all()
        for call in [comm.reduce_scatter, comm.scatter, comm.all_to_all]:
            assert call(frozen).all()
        comm.gather(frozen)
        comm.all_gather_v(frozen)
        comm.all_to_all_v(frozen, [length // 3] * 3)

    on_threads(3, work)


def test_a_receive_can_be_cancelled_until_it_is_matched():
    def work(comm):
        other, (first, second) = 1 - comm.rank, np.zeros((2, 1))
        cancelled, kept = (comm.start_receive(it, other) for it in (first, second))
        assert cancelled.cancel() and cancelled.cancel()
        with raises(allhands.CancelledError, [], "it was cancelled"):
            cancelled.wait()
        comm.barrier()
        first[0] = 7
        send = comm.start_send(first, other)
        assert kept.wait() and not kept.cancel() and second[0] == 7
        assert not send.cancel() and send.wait()

    on_threads(2, work)


def test_closing_ends_a_receive_that_nobody_answers():
    def work(comm):
        unanswered = comm.start_receive(np.zeros(1), 1 - comm.rank)
        comm.close()
        with raises(allhands.RankLeftError, [1 - comm.rank]):
            unanswered.wait()

    on_threads(2, work)


def test_large_messages_are_swapped_in_the_background():
    def work(comm):
        other, theirs = 1 - comm.rank, np.zeros(1_000_000)
        received = comm.start_receive(theirs, other)
        assert not received.wait(timeout=0)
        comm.barrier()
        # Nothing else holds this array.
        sent = comm.start_send(np.full(1_000_000, comm.rank + 1.0), other)
        assert sent.wait() and received.wait()
        same(theirs, np.full(1_000_000, other + 1.0))

    on_threads(2, work)


def test_objects():
    def work(comm):
        ours = {"rank": np.int8(comm.rank)}
        assert comm.broadcast_value(ours if comm.rank == 1 else lambda: 0, 1) == {
            "rank": 1
        }
        assert comm.all_gather_value(ours) == [{"rank": rank} for rank in range(5)]
        assert comm.all_reduce_value(str(comm.rank), operator.add) == "01234"

    on_threads(5, work)


def test_sub_groups_blame_in_the_worlds_numbers():
    def work(comm):
        with comm.duplicate() as twin:
            assert (twin.rank, twin.world_size) == (comm.rank, 4)
        pair = comm.split(color=comm.rank % 2, key=4 - comm.rank)
        assert pair.all_gather_value(comm.rank) == [comm.rank % 2 + 2, comm.rank % 2]
        with raises(allhands.InvalidInputError, [3]):
            comm.barrier()
            pair.all_reduce([1] if comm.rank == 3 else np.ones(1))
            comm.barrier()

    on_threads(4, work)


def test_stats_show_the_python_line():
    def work(comm):
        comm.all_reduce(np.ones(4, np.float32))
        return comm.stats()

    stats, line = on_threads(2, work)[0], work.__code__.co_firstlineno + 1
    assert stats.recent_calls == [f"#0 all_reduce(4 x f32, Sum) at {__file__}:{line}"]
    assert stats.calls == 1 and stats.bytes_sent == stats.bytes_received > 16


def test_objects_are_gathered_and_scattered():
    def work(comm):
        objects = [None, {"long": "x" * 100_000}, range(3)]
        ours = comm.scatter_value(objects if comm.rank == 1 else None, 1)
        assert ours == objects[comm.rank]
        assert comm.gather_value(ours, 2) == (objects if comm.rank == 2 else None)

    on_threads(3, work)
