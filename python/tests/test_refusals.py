import pickle
import re
import sys
import weakref
from datetime import timedelta
from pathlib import Path

import allhands
import numpy as np
import pytest
from support import COMMAND, on_threads, raises, started


class Device:
    def __dlpack__(self, **_):
        raise BufferError("on a GPU")


BAD_ARRAYS = {
    "the array is read-only": np.frombuffer(bytes(32)),
    "read-only, but this call writes": np.frombuffer(bytes(64))[::2],
    "is read-only, but": bytes(4),
    "its mask would be ignored": np.ma.masked_array(np.ones(8), [0, 1] * 4)[::2],
    "this Device cannot be used as an array": Device(),
    "masked": np.ma.masked_array(np.ones(4), [0, 1, 0, 0]),
    "a NumPy array is needed, not list": [1.0] * 4,
    "array is read-only": np.float64(1),
    "dtype object is not supported": np.array([None] * 4),
    "dtype <U1 is not": np.array(list("abcd")),
    "dtype >f8 is not": np.ones(4, ">f8"),
    "dtype datetime64[s] is not": np.zeros(4, "M8[s]"),
    "dtype |V2 is not": np.zeros(4, "V2"),
}
SHARED = np.ones(4)
BAD_CALLS = {
    **{
        text: lambda comm, it=it: comm.all_reduce(it) for text, it in BAD_ARRAYS.items()
    },
    "op must be one of 'sum', 'product'": lambda comm: comm.all_reduce(
        np.ones(4), "mean"
    ),
    "BitOr is not defined for f64": lambda comm: comm.all_reduce(np.ones(4), "bit_or"),
    "have the op 'sum', but not 'max'": lambda comm: comm.all_reduce(
        np.ones(4, "c8"), "max"
    ),
    "root must be a whole number, 0 or more, not -1": lambda comm: comm.broadcast(
        SHARED, -1
    ),
    "there is no rank 2": lambda comm: comm.broadcast(np.ones(4), 2),
    "length 3 does not make 2 equal": lambda comm: comm.reduce_scatter(np.ones((3, 2))),
    "length 1 does not make 2 equal": lambda comm: comm.scatter(np.ones(1, "c8"), 1),
    "add up to 4, but the array's length is 2": lambda comm: comm.all_to_all_v(
        np.eye(2), [2, 2]
    ),
    "counts must be a sequence": lambda comm: comm.all_to_all_v(np.ones(2), [3, -1]),
    "has the dtype int64, but the array has float64": lambda comm: comm.all_gather(
        np.ones(2), out=np.ones(4, int)
    ),
    "the output has 3 elements": lambda comm: comm.all_gather(
        np.ones(2), out=np.ones(3)
    ),
    "shares memory": lambda comm: comm.all_gather(SHARED[2:], out=SHARED),
    "`out` has the dtype int64": lambda comm: comm.all_reduce(
        np.ones(4), out=np.ones(4, int)
    ),
    "the output has 5 elements, not 4": lambda comm: comm.reduce(
        np.ones(4), "sum", 1, out=np.ones(5)
    ),
    "the output has 4 elements, not 2": lambda comm: comm.reduce_scatter(
        np.ones(4), out=np.ones(4)
    ),
    "for `out`, the array is read-only": lambda comm: comm.start_all_reduce(
        np.ones(4), out=np.frombuffer(bytes(32))
    ),
    "for `out`, the array shares memory": lambda comm: comm.all_reduce(
        SHARED[1:], out=SHARED[:3]
    ),
    "`out`, the array shares": lambda comm: comm.all_to_all(SHARED, out=SHARED),
    "cannot pickle": lambda comm: comm.all_gather_value(lambda: 0),
    "a scan cannot take an average": lambda comm: comm.scan(np.ones(1), "average"),
    "must be a sequence of": lambda comm: comm.scatter_v(np.ones(2), None, 1),
    "an object for each rank": lambda comm: comm.scatter_value(None, 1),
    "there are 3 values for 2 ranks": lambda comm: comm.scatter_value("abc", 1),
    "color must be": lambda comm: comm.split("red"),
}


@pytest.mark.parametrize("text", BAD_CALLS)
def test_a_bad_argument_is_explained_to_every_rank(text):
    def work(comm):
        with raises(allhands.InvalidInputError, [1], text) as caught:
            BAD_CALLS[text](comm) if comm.rank else comm.all_reduce(np.ones(4))
        return str(caught.value)

    assert f"{__file__}:" in on_threads(2, work)[0]


def test_alone_a_bad_array_leaves_the_communicator_usable():
    with allhands.join() as comm:
        for text, array in BAD_ARRAYS.items():
            with raises(allhands.InvalidInputError, [0], text):
                comm.all_reduce(array)
        assert comm.all_reduce(np.ones(1)) == 1


def test_a_mismatch_shows_both_python_lines():
    def work(comm):
        with raises(allhands.MismatchError, [2]) as caught:
            if comm.rank == 2:
                comm.all_reduce(np.ones(3, np.float32), "max")
            comm.all_reduce(np.ones(4, np.float32))
        return str(caught.value)

    first = work.__code__.co_firstlineno
    for text in on_threads(3, work):
        assert (
            f"rank 2 called all_reduce(3 x f32, Max) at {__file__}:{first + 3}" in text
        )
        assert (
            f"ranks 0, 1 called all_reduce(4 x f32, Sum) at {__file__}:{first + 4}"
            in text
        )


def test_rows_of_another_shape_are_a_mismatch():
    def work(comm):
        if comm.rank == 0:
            comm.scatter_v(np.ones((2, 2)), [1, 1])
            return
        with raises(allhands.MismatchError, [0], "does not make whole rows"):
            comm.scatter_v(np.ones((0, 3)), None)

    on_threads(2, work)


def test_closing_raises_what_no_call_has():
    def work(comm):
        with raises(allhands.InvalidInputError, [comm.rank], "there is no rank 5"):
            comm.send(np.ones(1), 5)
        if comm.rank == 0:
            comm.send(np.ones(2), 1)
        with raises(allhands.MismatchError, [0, 1], "sent 2 x f64 with tag 0"):
            comm.receive(np.ones(3), 0) if comm.rank else comm.close()

    on_threads(2, work)


def test_an_exception_in_merge_reaches_its_rank_and_aborts_the_rest():
    def work(comm):
        with pytest.raises(
            (ZeroDivisionError, allhands.AbortedError), match="by zero"
        ) as it:
            comm.all_reduce_value(0, lambda a, b: a / b)
        return it.type

    assert set(on_threads(2, work)) == {ZeroDivisionError, allhands.AbortedError}


def test_a_merge_that_makes_a_call_is_refused():
    def work(comm):
        with raises(
            allhands.InvalidInputError, [0], "a merge function cannot make calls"
        ):
            comm.all_reduce_value(0, lambda *_: comm.barrier())

    on_threads(2, work)


def test_each_of_the_crates_error_kinds_is_a_class_that_survives_pickling():
    source = (Path(__file__).parents[2] / "src/error.rs").read_text()
    kinds = re.findall(
        r"^    (\w+),$", source.split("enum ErrorKind")[1].split("}")[0], re.MULTILINE
    )
    assert len(kinds) >= 11
    for kind in kinds:
        error = pickle.loads(
            pickle.dumps(getattr(allhands, f"{kind}Error")("why", [1, 2]))
        )
        assert isinstance(error, allhands.Error)
        assert (type(error).__name__, str(error), error.ranks) == (
            f"{kind}Error",
            "why",
            [1, 2],
        )


@pytest.mark.parametrize(
    ("settings", "text"),
    [
        ({"wrold_size": 2}, "wrold_size is not a setting"),
        ({"rank": "0"}, "rank must be a whole number"),
        ({"call_timeout": float("inf")}, "call_timeout must be a duration"),
        ({"call_timeout": timedelta(days=999)}, "call_timeout must be from"),
        ({"token": b"secret"}, "token cannot be of type bytes"),
        ({"world_size": np.int64(2)}, "ALLHANDS_COORDINATOR must be set"),
    ],
)
def test_a_bad_setting_is_named(settings, text):
    with raises(allhands.ConfigError, [], text):
        allhands.join(**settings)


def test_a_keyword_outranks_its_variable(monkeypatch):
    monkeypatch.setenv("ALLHANDS_TRANSPORT", "pigeon")
    with raises(allhands.ConfigError, [], "ALLHANDS_TRANSPORT"):
        allhands.join()
    allhands.join(transport="tcp").close()


def test_a_join_that_times_out_names_the_missing():
    with allhands.Coordinator(3) as it, raises(allhands.JoinError, [0, 2]):
        allhands.join(coordinator=it.address, rank=1, join_timeout=0.2)


def test_a_federated_party_runs_no_code_from_a_pickle():
    class Exits:
        def __reduce__(self):
            return sys.exit, ()

    with started(*COMMAND, "hub", "-n", 1, "--listen", "127.0.0.1:0") as hub:
        lines = (re.search(r"127\.0\.0\.1:\d+", line) for line in hub.stdout)
        address = next(filter(None, lines))[0]
        party = {"federated_world_size": 1, "federated_rank": 0}
        with allhands.join(federated_server_address=address, **party) as comm:
            assert comm.all_gather_value({"a": (1, 2.0, b"c")}) == [
                {"a": (1, 2.0, b"c")}
            ]
            with raises(
                allhands.InvalidInputError, [0], "only plain data, not 'sys.exit'"
            ):
                comm.all_gather_value(Exits())


def test_an_array_that_a_transfer_is_filling_cannot_be_used():
    with allhands.join() as comm:
        array = np.zeros(4)
        pending = comm.start_receive(array[:3], 0)
        for call in comm.all_reduce, comm.all_gather, lambda it: comm.start_send(it, 0):
            with pytest.raises(allhands.InvalidInputError, match="shares memory"):
                call(array[2:])
        comm.all_reduce(array[3:])
        comm.send(np.ones(3), 0)
        assert pending.wait() and comm.all_reduce(array).tolist() == [1, 1, 1, 0]


def test_each_of_many_transfers_has_its_own_array_to_itself():
    with allhands.join() as comm:
        rows = np.zeros((20, 2))
        pending = [comm.start_receive(row, 0) for row in rows]
        for row, receiving in zip(rows, pending):
            with pytest.raises(allhands.InvalidInputError, match="shares memory"):
                comm.all_reduce(row[1:])
            comm.send(np.ones(2), 0)
            assert receiving.wait() and comm.all_reduce(row).all()


def test_a_send_that_nobody_waits_for_keeps_its_array_only_until_it_ends():
    def work(comm):
        if comm.rank == 1:
            comm.barrier()
            assert (comm.receive_array(float, 0) == 7).all()
            return
        array = np.full(100_000, 7.0)
        kept = weakref.ref(array)
        comm.start_send(array, 1)
        del array
        assert kept() is not None
        comm.barrier()
        comm.close()
        assert kept() is None

    on_threads(2, work)


def test_sends_share_an_array_that_nothing_may_write_until_they_end():
    def work(comm):
        array = np.full(100_000, 7.0)
        if comm.rank == 1:
            comm.barrier()
            received = [comm.receive(np.zeros_like(array), 0) for _ in range(2)]
            assert np.array_equal(received, [array] * 2)
            return comm.barrier()
        read_only = array.view()
        read_only.flags.writeable = False
        sends = [comm.start_send(it, 1) for it in (read_only, array)]
        with pytest.raises(allhands.InvalidInputError, match="shares memory"):
            comm.start_receive(array, 1)
        comm.barrier()
        comm.barrier()
        # They have ended, though nobody has waited for them.
        pending = comm.start_receive(array, 0)
        comm.send(np.zeros_like(array), 0)
        assert all(it.wait() for it in [pending, *sends]) and not array.any()

    on_threads(2, work)
