"""Arrays in any layout, and objects that are not NumPy's."""

import array
import ctypes
import mmap

import allhands
import numpy as np
import pytest
from numpy.testing import assert_equal
from support import on_threads, raises

LAYOUTS = {
    "a slice": lambda whole: whole.reshape(12, 16)[::2, 3:7],
    "reversed": lambda whole: whole[23::-1].reshape(6, 4),
    "Fortran order": lambda whole: whole[:24].reshape(6, 4, order="F"),
    "unaligned": lambda whole: whole.view("u1")[1:193].view("i8").reshape(6, 4),
}
CALLS = {
    "all_reduce": [],
    "reduce": ["sum", 1],
    "broadcast": [2],
    "scan": [],
    "reduce_scatter": [],
    "all_gather": [],
    "gather_v": [1],
    "scatter_v": [[1, 0, 5], 1],
    "all_to_all": [],
}


class OnlyDLPack:
    def __init__(self, values):
        self.values = values

    def __dlpack__(self, **options):
        return self.values.__dlpack__(**options)

    def __dlpack_device__(self):
        return self.values.__dlpack_device__()


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_layout_changes_no_result_and_nothing_beside_the_array(layout):
    def work(comm):
        values = np.arange(24).reshape(6, 4) * (comm.rank + 1)
        for name, rest in CALLS.items():
            plain = values.copy()
            expected = getattr(comm, name)(plain, *rest)
            for is_started in False, True:
                whole, wanted = np.full((2, 192), -1)
                # Rank 0 has the usual layout, so a call must go by index and not by address.
                lay_out = (
                    LAYOUTS[layout] if comm.rank else lambda it: it[:24].reshape(6, 4)
                )
                ours = lay_out(whole)
                ours[...], lay_out(wanted)[...] = values, plain
                assert comm.rank == 0 or not ours.flags.carray
                result = getattr(comm, "start_" * is_started + name)(ours, *rest)
                assert_equal(result.result() if is_started else result, expected)
                assert_equal(whole, wanted)

    on_threads(3, work)


@pytest.mark.parametrize("rows", [0, 6, 6_000])
@pytest.mark.parametrize("step", [1, 2])
def test_out_gets_the_result_and_the_array_is_only_read(rows, step):
    def work(comm):
        values = (np.arange(rows * 2 * step) * (comm.rank + 1j)).reshape(-1, 2)[::step]
        values.flags.writeable = False
        for name in "all_reduce", "reduce", "reduce_scatter", "all_to_all":
            expected = getattr(comm, name)(values.copy(), *CALLS[name])
            if name == "reduce" and comm.rank != 1:
                expected[...] = -1
            for is_started in False, True:
                out = np.full((len(expected) * step, 2), -1, complex)[::step]
                call = getattr(comm, "start_" * is_started + name)
                result = call(values, *CALLS[name], out=out)
                assert (result.result() if is_started else result) is out
                assert_equal(out, expected)

    on_threads(3, work)


def test_a_reduction_works_in_place_if_out_is_the_array():
    def work(comm):
        for ours in np.ones(2), np.ones(4)[::2], array.array("d", [1, 1]):
            assert comm.all_reduce(ours, out=ours) is ours
            assert comm.start_reduce(ours, "sum", 1, out=ours).result() is ours
            assert ours.tolist() == [4 if comm.rank == 1 else 2] * 2

    on_threads(2, work)


def test_columns_of_one_grid_are_sent_and_received_at_once():
    def work(comm):
        grid, other = np.full((10_000, 4), float(comm.rank)), 1 - comm.rank
        receiving = comm.start_receive(grid[:, 0], other, tag=1)
        comm.send_receive(grid[:, 1], other, grid[:, 3], other)
        comm.send(grid[:, 2] + 10, other, tag=1)
        assert receiving.wait()
        assert (grid == [other + 10, comm.rank, comm.rank, other]).all()
        # Only the first wait copies.
        grid[:, 0] = -1
        assert receiving.wait() and (grid[:, 0] == -1).all()
        comm.all_gather(np.full(5_000, comm.rank + 5.0), out=grid[:, 1])
        assert_equal(grid[:, 1], np.repeat([5, 6], 5_000))

    on_threads(2, work)


@pytest.mark.parametrize(
    "make",
    [
        lambda: bytearray(4),
        lambda: array.array("d", [0] * 4),
        lambda: (ctypes.c_int32 * 4)(),
        lambda: mmap.mmap(-1, 4),
        lambda: memoryview(array.array("h", [0] * 8))[::2],
    ],
)
def test_an_object_with_the_buffer_protocol_is_an_array(make):
    def work(comm):
        ours = make()
        ours[1] = comm.rank + 1
        gathered = comm.all_gather(ours)
        assert gathered.tolist() == [0, 1, 0, 0, 0, 2, 0, 0]
        assert gathered.itemsize == memoryview(ours).itemsize
        assert comm.all_reduce(ours) is ours and ours[1] == 3

    on_threads(2, work)


def test_a_buffer_cannot_be_freed_while_a_call_has_it():
    with allhands.join() as comm:
        data = bytearray(5)
        receiving = comm.start_receive(data, 0)
        with pytest.raises(BufferError):
            data.clear()
        with raises(allhands.InvalidInputError, [0], "shares memory"):
            comm.all_reduce(data)
        comm.send(b"hello", 0)
        assert receiving.wait() and data == b"hello"
        data.clear()


def test_an_object_with_dlpack_is_an_array():
    def work(comm):
        values = np.arange(6, dtype=np.float32)
        ours = OnlyDLPack(values[::2])
        assert_equal(comm.all_gather(ours), np.float32([0, 2, 4] * 2))
        if np.lib.NumpyVersion(np.__version__) < "2.2.5":
            with pytest.raises(allhands.InvalidInputError, match="needs NumPy 2.2.5"):
                comm.all_reduce(ours)
        else:
            assert comm.all_reduce(ours) is ours
            assert values.tolist() == [0, 1, 4, 3, 8, 5]

    on_threads(2, work)


def test_a_compressed_sum_takes_any_array():
    def work(comm):
        grid, buffer = np.ones((3, 2), np.float32), array.array("f", [1, 2])
        for ours in grid[:, 1], buffer:
            comm.all_reduce(ours, compression=allhands.Compressor("bf16"))
        assert (grid == [1, 2]).all() and buffer.tolist() == [2, 4]
        comm.all_reduce(
            buffer, out=grid[1:, 0], compression=allhands.Compressor("bf16")
        )
        assert grid[:, 0].tolist() == [1, 4, 8] and buffer.tolist() == [2, 4]

    on_threads(2, work)


def test_a_tensor_whose_memory_is_not_its_values_is_refused():
    class Negated(OnlyDLPack):
        def is_neg(self):
            return True

    with allhands.join() as comm, raises(allhands.InvalidInputError, [0], "negated"):
        comm.all_gather(Negated(np.ones(2)))
