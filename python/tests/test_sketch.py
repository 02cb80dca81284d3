import pickle

import allhands
import numpy as np
import pytest
import scipy.sparse
from numpy.testing import assert_array_equal
from support import COMMAND, on_threads, raises, run

STORED = (
    '{"format":1,"kinds":["numeric","categorical"],"pointers":[0,2,5],'
    '"values":[1.5,4.0,0.0,1.0,2.0],"min_values":[-1.0,0.0]}'
)


def cuts_of(rows, bins=4, **options):
    sketch = allhands.Sketch(rows.shape[1], bins)
    sketch.push(rows, **options)
    with allhands.join() as comm:
        return sketch.cuts(comm)


def test_ranks_get_the_same_quantiles_of_the_whole_table():
    random = np.random.default_rng(0)
    table = np.column_stack(
        [np.sort(random.normal(size=30_000)), np.arange(30_000) % 5]
    )

    def work(comm):
        sketch = allhands.Sketch(2, bins=16, categorical=[1])
        for batch in np.split(np.split(table, 3)[comm.rank], 4):
            sketch.push(batch)
        return sketch.quantiles(comm)

    quantiles, *others = on_threads(3, work)
    cuts = quantiles.cuts()
    assert all(other.cuts() == cuts for other in others)
    bins = cuts.bin(table)
    assert_array_equal(bins[:, 1], table[:, 1])
    edges = np.cumsum(np.bincount(bins[:, 0])) / len(table)
    assert np.abs(edges - np.arange(1, 17) / 16).max() < 1 / 256 + 1e-4
    assert quantiles.quantile(0, 1.0) == table[-1, 0]
    assert quantiles.weight_below(0, np.inf) == len(table)
    assert quantiles.quantile(1, 0.5) is quantiles.quantile(-1, 0.5) is None


def test_every_form_of_a_table_gives_the_same_cuts():
    dense = np.arange(1.0, 201).reshape(100, 2)
    dense[::3, 1] = np.nan
    holes = np.nan_to_num(dense)
    single = scipy.sparse.csr_array(holes)
    halves = (
        np.repeat(single.data / 2, 2),
        np.repeat(single.indices, 2),
        2 * single.indptr,
    )
    for rows in [
        np.asfortranarray(dense, np.float32),
        np.ma.masked_equal(holes.astype(int), 0),
        scipy.sparse.csc_matrix(holes),
        scipy.sparse.csr_array(halves),
    ]:
        assert cuts_of(rows) == cuts_of(dense)
    assert_array_equal(cuts_of(dense)[0][:3], [51, 101, 151])


def test_weights_and_hessians_multiply():
    rows = np.arange(100).reshape(-1, 1)
    cuts = cuts_of(rows, 2, weights=rows[:, 0] < 60, hessians=rows[:, 0] >= 20)
    assert cuts[0][0] == 40


def test_columns_that_are_split_can_be_gathered():
    table = np.arange(300).reshape(100, 3)

    def work(comm):
        sketch = allhands.Sketch(1, bins=4)
        sketch.push(table[:, [comm.rank]])
        return sketch.cuts(comm, "columns").gather(comm)

    assert on_threads(3, work) == [cuts_of(table)] * 3


def test_a_bad_value_is_raised_on_every_rank_and_the_group_goes_on():
    def work(comm):
        sketch = allhands.Sketch(1)
        sketch.push([[np.inf if comm.rank else 1.0]])
        assert (sketch.fault is None) == (comm.rank == 0)
        with raises(allhands.InvalidInputError, [1], "column 0 has inf in row 0"):
            sketch.cuts(comm)
        comm.barrier()

    on_threads(2, work)


@pytest.mark.parametrize(
    ("attempt", "text"),
    [
        (lambda: allhands.Sketch(1).push([1.0, 2.0]), "not float64 of shape (2,)"),
        (lambda: allhands.Sketch(1).push([["1"]]), "not <U1"),
        (lambda: allhands.Sketch(1).push([[1j]]), "not complex128"),
        (lambda: allhands.Sketch(3).push(scipy.sparse.eye(2)), "has shape (2, 2)"),
        (lambda: allhands.Sketch(2, categorical=[2]), "no column 2"),
        (lambda: allhands.Sketch(2, categorical=[False, True]), "no column False"),
        (lambda: allhands.Sketch(1, bins=1).cuts(), "1 bins were asked for"),
        (lambda: allhands.Sketch(1).cuts(split="row"), "split"),
        (lambda: allhands.Cuts.from_json(STORED).bin([[1.0]]), "have 1 columns"),
        (lambda: allhands.Cuts.from_json('{"format": 3}'), "have format 3"),
        (lambda: allhands.Sketch(2, categorical=["a"]), "columns have no names"),
        (lambda: allhands.Sketch(["a"]).quantiles().quantile("b", 0), "no column 'b'"),
        (lambda: allhands.Sketch(["a", "a"]).cuts()["a"], "several columns"),
    ],
)
def test_what_is_no_table_is_refused(attempt, text):
    with raises(allhands.InvalidInputError, [], text):
        attempt()


def test_stored_cuts():
    cuts = allhands.Cuts.from_json(STORED)
    assert cuts.to_json() == STORED
    assert [list(column) for column in cuts] == [[1.5, 4], [0, 1, 2]]
    assert_array_equal(cuts.bin([[1.5, 2], [np.nan, 3]]), [[1, 2], [-1, -1]])
    first_release = b"callhands\nCuts.from_json\n(V%b\ntR." % STORED.encode()
    assert pickle.loads(b"\x80\x04" + first_release) == cuts
    assert pickle.loads(pickle.dumps(cuts)) == cuts
    assert b"_sketch" not in pickle.dumps(cuts)


def test_cuts_are_read_from_what_the_command_prints(tmp_path):
    table = np.column_stack(
        [np.random.default_rng(0).normal(size=500), np.arange(500) % 3]
    )
    table = table.astype(np.float32)
    lines = [f"{x},{'abc'[int(code)]}" for x, code in table.tolist()]
    (tmp_path / "t.csv").write_text("\n".join(["x,letter", *lines]))
    sketch = allhands.Sketch(2, categorical=[1])
    sketch.push(table)
    launcher = [*COMMAND, "run", "-n", 2, "--no-prefix", "--"]
    printed = run(*launcher, *COMMAND, "sketch", tmp_path / "t.csv", "--json")
    assert allhands.Cuts.from_json(printed) == sketch.cuts()


def test_pandas_frames_with_nullable_types():
    pandas = pytest.importorskip("pandas")
    plain = np.array(
        [[1, 0.5, 1, 7, 1, 4], [np.nan] * 4 + [0, 5], [3, 2.5, 0, 9, 1, 6]]
    )
    kinds = ["Int64", "Float64", "boolean", "category", bool, int]
    frame = pandas.DataFrame(plain).astype(dict(enumerate(kinds)))
    weights = pandas.Series([1, 2, 3], dtype="UInt8")
    cuts = cuts_of(frame, weights=weights, hessians=weights.array)
    assert cuts == cuts_of(plain, weights=[1, 4, 9])
    assert_array_equal(cuts.bin(frame), cuts.bin(plain))
    for column in [0], [3], [5]:
        assert cuts_of(frame[column]) == cuts_of(plain[:, column])
    for values in [1j], [[1]], ["1", 2]:
        with raises(
            allhands.InvalidInputError, [], "column 'town' of rows must be real"
        ):
            cuts_of(pandas.DataFrame({"town": values}))


def test_several_fractions_at_once():
    sketch = allhands.Sketch(1)
    sketch.push(np.arange(101).reshape(-1, 1))
    quantiles = sketch.quantiles()
    assert_array_equal(quantiles.quantile(0, [0, 0.5, 1, 2]), [0, 50, 100, np.nan])
    assert quantiles.quantile(0, np.full((2, 3), 0.5)).shape == (2, 3)
    assert quantiles.quantile(0, np.float32(0.5)) == 50


def test_a_sketch_and_its_quantiles_pickle():
    rows = np.random.default_rng(0).normal(size=(30_000, 2))
    sketch = allhands.Sketch(2, bins=4)
    sketch.push(rows[:20_000])
    copy = pickle.loads(pickle.dumps(sketch))
    copy.push(scipy.sparse.csr_array(rows[20_000:]))
    assert pickle.loads(pickle.dumps(copy.quantiles())).cuts() == cuts_of(rows)
    for stored in map(pickle.dumps, [sketch, sketch.quantiles()]):
        assert b"_sketch" not in stored
        with raises(allhands.InvalidInputError, [], "the format is 4"):
            pickle.loads(stored.replace(b"\n\3\0\0\0", b"\n\4\0\0\0", 1))


def test_64_bit_values_stay_apart():
    seconds = 1_700_000_000 + np.arange(3600).reshape(-1, 1)
    for rows in seconds, seconds / 1, scipy.sparse.csr_array(seconds):
        cuts = cuts_of(rows, 240)
        assert_array_equal(cuts[0][:-1], seconds[15::15, 0])
        assert_array_equal(cuts.bin(seconds)[:, 0], np.arange(3600) // 15)
        assert pickle.loads(pickle.dumps(cuts)) == cuts
    assert cuts_of(seconds.astype(np.float32)).values.dtype == np.float32
