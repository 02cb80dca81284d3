import datetime
import pickle
from decimal import Decimal

import allhands
import numpy as np
import pytest
from numpy.testing import assert_array_equal
from support import COMMAND, on_threads, raises, run

NOON = datetime.datetime(2024, 5, 1, 12, tzinfo=datetime.UTC)
TICK = datetime.timedelta(microseconds=1)
COLUMNS = {
    "id": [2**40 + 1, None, 2**40, 2**40 + 2],
    "price": [Decimal("0.3"), None, Decimal("0.1"), Decimal("0.7")],
    "town": ["Bern", None, "Aarau", "Chur"],
    "at": [NOON + TICK, None, NOON, NOON + 2 * TICK],
    "day": [datetime.date(2024, 5, it) if it else None for it in (2, 0, 1, 3)],
    "wait": [TICK, None, -TICK, 2 * TICK],
    "flag": [True, None, False, True],
    "nothing": [None] * 4,
}
BINS = np.array([[1] * 7, [-1] * 7, [0] * 7, [2] * 6 + [1]])
BINS = np.column_stack([BINS, [-1] * 4])


def with_pandas(columns):
    return pytest.importorskip("pandas").DataFrame(columns)


def with_pandas_objects(columns):
    return pytest.importorskip("pandas").DataFrame(columns, dtype=object)


def with_pandas_categories(columns):
    return with_pandas(columns).astype("category")


def with_pandas_on_arrow(columns):
    pandas = pytest.importorskip("pandas")
    return with_arrow(columns).to_pandas(types_mapper=pandas.ArrowDtype)


def with_polars(columns):
    return pytest.importorskip("polars").DataFrame(columns)


def with_polars_categories(columns):
    polars = pytest.importorskip("polars")
    return with_polars(columns).cast({polars.String: polars.Categorical})


def with_arrow(columns):
    arrow = pytest.importorskip("pyarrow")
    table = arrow.table(columns)
    return arrow.concat_tables([table[:1], table[1:]])


def with_arrow_dictionaries(columns):
    arrow = pytest.importorskip("pyarrow")
    return arrow.record_batch(
        {name: arrow.array(it).dictionary_encode() for name, it in columns.items()}
    )


def with_a_stream(columns):
    class Stream:
        __arrow_c_stream__ = with_arrow(columns).__arrow_c_stream__

    return Stream()


FORMS = [it for name, it in list(globals().items()) if name.startswith("with_")]


@pytest.mark.parametrize("make", FORMS)
def test_frames_are_matched_by_name_with_their_categories_and_times(make):
    backwards = dict(reversed(COLUMNS.items()))
    shares = [(COLUMNS, 0, 0), (backwards, 0, 1), (COLUMNS, 1, 2), (backwards, 2, 4)]
    frames = [
        make({name: it[start:end] for name, it in columns.items()})
        for columns, start, end in shares
    ]
    alone = allhands.Sketch(len(COLUMNS))
    for frame in frames:
        alone.push(frame)

    def work(comm):
        sketch = allhands.Sketch(len(COLUMNS))
        sketch.push(frames[comm.rank])
        return pickle.loads(pickle.dumps(sketch.quantiles(comm)))

    for quantiles in [alone.quantiles(), *on_threads(4, work)]:
        cuts = pickle.loads(pickle.dumps(quantiles.cuts()))
        assert cuts.names == quantiles.names == tuple(COLUMNS)
        assert cuts.categories("town") == ["Aarau", "Bern", "Chur"]
        assert_array_equal(cuts["price"][:2], [0.3, 0.7])
        assert_array_equal(cuts.bin(make(backwards)), BINS)
        assert quantiles.quantile("id", 0.5) == 2**40 + 1
        median = quantiles.quantile("at", 0.5)
        assert median == np.datetime64("2024-05-01T12:00:00.000001")
        assert quantiles.weight_below("at", median) == 1
        assert quantiles.weight_below("at", NOON + 2 * TICK) == 2
        waits = np.array([-1, 2, "NaT"], "m8[us]")
        assert_array_equal(quantiles.quantile("wait", [0, 1, 2]), waits)
        assert quantiles.quantile("town", 0.5) is None


def test_times_are_the_same_in_any_unit_and_zone():
    pandas = pytest.importorskip("pandas")
    times = pandas.date_range("2024-05-01", periods=60, freq="ms", tz="UTC")
    sketch = allhands.Sketch(["at"])
    for form in times.as_unit("ms"), times.as_unit("ns").tz_convert("Asia/Tokyo"):
        sketch.push(pandas.DataFrame({"at": form}))
    assert len(sketch.cuts()["at"]) == 60
    assert sketch.quantiles().weight_below("at", times[7]) == 14
    with raises(allhands.InvalidInputError, [], "a time column cannot be compared"):
        sketch.quantiles().weight_below("at", TICK)


def test_records_and_codes_that_are_listed_by_name():
    records = np.array([(2, 0.5, "b"), (0, 1.5, "a")], "i4, f4, U1")
    sketch = allhands.Sketch(["f2", "f1", "f0"], categorical=["f0"])
    sketch.push(records)
    assert_array_equal(sketch.cuts().bin(records), [[1, 0, 2], [0, 1, 0]])
    with raises(allhands.InvalidInputError, [], 'the rows have no column "f2"'):
        sketch.cuts().bin(records[["f0", "f1"]])


def test_numbers_as_labels_are_positions():
    frame, sketch = with_pandas([[1, 10], [2, 20]]), allhands.Sketch(2)
    sketch.push(frame[[1, 0]])
    assert sketch.cuts().names is None
    assert (sketch.cuts()[0][0], sketch.cuts()[1][0]) == (2, 20)


def test_the_commands_cuts_bin_a_frame_by_name(tmp_path):
    (tmp_path / "t.csv").write_text("mass,town\n0.7,Bern\n39.1,Aarau\n")
    cuts = allhands.Cuts.from_json(
        run(*COMMAND, "sketch", tmp_path / "t.csv", "--json")
    )
    frame = with_pandas({"town": ["Bern", "Sion"], "mass": [39.1, 0.7]})
    assert_array_equal(cuts.bin(frame), [[1, 1], [0, -1]])
