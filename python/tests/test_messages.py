"""Messages from any source, with any tag, of unknown length, or of objects."""

import threading
import time
from datetime import timedelta

import allhands
import numpy as np
import pytest
from allhands import ANY_SOURCE, ANY_TAG, MessageStatus
from numpy.testing import assert_equal
from support import PATIENCE, on_threads, raises


@pytest.mark.parametrize("rows", [0, 2, 10_000])
def test_a_message_of_unknown_length_is_received_in_four_ways(rows):
    message = np.arange(rows * 3).reshape(rows, 3) * 1j

    def work(comm):
        if comm.rank == 2:
            for tag in 7, 3, 9, 1:
                comm.send(message, 0, tag)
        if comm.rank > 0:
            return
        status = comm.probe(ANY_SOURCE, ANY_TAG)
        assert status == MessageStatus(source=2, tag=7, nbytes=message.nbytes)
        exact = np.empty(status.count(complex), complex)
        assert_equal(comm.receive(exact, status.source, status.tag), message.ravel())

        new = comm.receive_array((complex, 3), 2, ANY_TAG, status=status)
        assert (new.shape, status.tag) == (message.shape, 3)
        assert_equal(new, message)

        first, second = np.full((2, rows * 3 + 1), -1, complex)
        comm.receive(first, ANY_SOURCE, 9, status=status)
        assert comm.start_receive(second, 2, ANY_TAG, status=status).wait()
        assert (status.tag, status.count(complex)) == (1, rows * 3)
        assert_equal([first, second], [[*message.ravel(), -1]] * 2)

    on_threads(3, work)


def test_without_a_status_a_message_must_fill_its_array():
    with allhands.join() as comm:
        comm.send(np.ones(2), 0)
        with raises(allhands.MismatchError, [0], "sent 2 x f64 with tag 0"):
            comm.receive(np.ones(3), ANY_SOURCE)


def test_objects_of_any_size_travel_in_the_background():
    def work(comm):
        other, status = 1 - comm.rank, MessageStatus()
        cancelled = comm.start_receive_value(ANY_SOURCE, 5)
        receiving = comm.start_receive_value(ANY_SOURCE, ANY_TAG, status=status)
        assert cancelled.cancel()
        comm.barrier()
        sending = comm.start_send_value({"from": "x" * 100_000 * comm.rank}, other, 5)
        assert receiving.result() == {"from": "x" * 100_000 * other}
        assert (status.source, status.tag) == (other, 5) and sending.wait()

    on_threads(2, work)


def test_a_bad_receive_takes_no_message():
    with allhands.join() as comm:
        comm.send_value("kept", 0)
        for source, tag, status, text in [
            (None, 0, None, "a rank must be a whole number"),
            (-1, 0, None, "a rank must be a whole number"),
            (ANY_TAG, 0, None, "a rank must be a whole number"),
            (0, ANY_SOURCE, None, "tag must be a whole number"),
            (1, ANY_TAG, None, "there is no rank 1"),
            (0, 0, {}, "status must be"),
        ]:
            with pytest.raises(allhands.InvalidInputError, match=text):
                comm.receive_value(source, tag, status=status)
        assert comm.receive_value(0) == "kept"


class Unloadable:
    """Stands for a class that the receiver's version of the program lacks."""

    def __reduce__(self):
        return __import__, ("a_module_of_the_next_version",)


def test_a_value_that_cannot_be_unpickled_fails_only_its_receive():
    def work(comm):
        if comm.rank == 0:
            for value in Unloadable(), ["x" * 100_000, Unloadable()]:
                comm.send_value(value, 1, 4)
            comm.send(np.zeros(3, np.uint8), 1, 4)
            comm.send_value("later", 1, 4)
        else:
            text, status = "what rank 0 sent with tag 4 was dropped", MessageStatus()
            with raises(allhands.InvalidInputError, [], text):
                comm.receive_value(ANY_SOURCE, ANY_TAG, status=status)
            assert status.tag == 4
            with raises(allhands.InvalidInputError, [], "ModuleNotFoundError"):
                comm.start_receive_value(0, 4).result()
            with raises(allhands.InvalidInputError, [], text):
                comm.receive_value(0, 4)
            assert comm.receive_value(0, 4) == "later"
        comm.barrier()

    on_threads(2, work)


def test_a_receive_counts_towards_the_timeout_only_during_its_wait():
    timed_out = threading.Event()

    def work(comm):
        other = 1 - comm.rank
        stop = comm.start_receive(np.ones(1), other, tag=9)
        assert not stop.wait(0.01)
        comm._handle.set_call_timeout(timedelta(seconds=0.5))
        # The ranks compute, and look now and then.
        for _ in range(15):
            time.sleep(0.1)
            assert not stop.wait(0)
        if comm.rank == 0:
            with raises(allhands.TimeoutError, [1], "receive from rank 1 with tag 9"):
                stop.wait()
            timed_out.set()
        assert timed_out.wait(PATIENCE)
        comm.abort("the test is over")

    on_threads(2, work)
