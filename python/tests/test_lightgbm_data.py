"""Whatever form a rank's rows have, the group gets the bins and categories of the pooled rows."""

import allhands
import lightgbm
import numpy as np
import pytest
import scipy.sparse
from lightgbm_support import (
    ALL,
    ONE_EMPTY,
    ROWS,
    SETTINGS,
    TARGET,
    UNEVEN,
    assert_pooled,
    in_group,
    train,
)
from support import raises

NAMES = list("abcde")


class Batches(lightgbm.Sequence):
    def __init__(self, rows):
        self.rows = rows

    def __getitem__(self, index):
        return self.rows[index]

    def __len__(self):
        return len(self.rows)


def frame(library, maker):
    def make(rows):
        columns = dict(zip(NAMES, rows.T.copy(), strict=True))
        return getattr(pytest.importorskip(library), maker)(columns)

    return make


FORMS = {
    "array": np.array,
    "float32": lambda rows: np.asfortranarray(rows, np.float32),
    "arrays": lambda rows: [rows[:9], rows[9:]],
    "sequences": lambda rows: [Batches(rows[:9]), Batches(rows[9:])],
    "sequence": Batches,
    "csr": scipy.sparse.csr_matrix,
    "csc": scipy.sparse.csc_matrix,
    "coo": scipy.sparse.coo_array,
    "pandas": frame("pandas", "DataFrame"),
    "arrow": frame("pyarrow", "table"),
    "polars": frame("polars", "DataFrame"),
}


@pytest.mark.parametrize("shares", [UNEVEN, ONE_EMPTY], ids=["uneven", "one empty"])
@pytest.mark.parametrize("form", FORMS)
def test_each_kind_of_table_gives_the_pooled_model(form, shares):
    def work(share, params):
        rows = FORMS[form](ROWS[share])
        return train(params, rows, TARGET[share], categorical_feature=[3])

    assert_pooled(work, shares)


@pytest.mark.parametrize(
    "settings",
    [
        {"max_bin": 7},
        {"max_bin_by_feature": [4, 9, 3, 4, 5]},
        {"subsample_for_bin": 100, "seed": 3},
        {"zero_as_missing": True},
        {"use_missing": False},
        {"min_data_in_bin": 40},
    ],
    ids=str,
)
def test_the_parameters_of_the_bins_apply_to_the_pooled_rows(settings):
    assert_pooled(
        lambda share, params: train(params | settings, ROWS[share], TARGET[share])
    )


def test_64_bit_values_stay_apart_with_more_ranks_than_columns():
    times = 1.7e12 + ROWS[:, :1] * 1000
    assert_pooled(
        lambda share, params: train(params, times[share], TARGET[share]), rows=times
    )


@pytest.mark.parametrize("shares", [UNEVEN, ONE_EMPTY], ids=["uneven", "one empty"])
@pytest.mark.parametrize("form", ["csv", "tsv", "libsvm", "binary"])
def test_files_give_the_pooled_model(tmp_path, form, shares):
    def work(share, params):
        path = tmp_path / f"up to {share.stop}"
        table = np.column_stack([TARGET, ROWS])[share]
        if form == "csv":
            header = ",".join([*NAMES, "target"])
            np.savetxt(
                path, np.roll(table, -1, 1), "%s", ",", header=header, comments=""
            )
            params = params | {"header": True, "label_column": "name:target"}
            params |= {"categorical_column": "name:d"}
        elif form == "tsv":
            np.savetxt(path, table, "%s", "\t")
        elif form == "libsvm":
            cells = [
                [f"{at}:{it}" for at, it in enumerate(row[1:]) if it] for row in table
            ]
            lines = zip(table[:, 0], cells, strict=True)
            path.write_text("".join(f"{a} {' '.join(b)}\n" for a, b in lines))
        else:
            lightgbm.Dataset(ROWS[share], TARGET[share], params=params).save_binary(
                path
            )
        held_out = [] if form == "binary" else [lightgbm.Dataset(path)]
        return lightgbm.train(params, lightgbm.Dataset(path), 4, held_out)

    scores = assert_pooled(work, shares, compares_shap=form != "binary").best_score
    assert scores["valid_0"] == pytest.approx(work(ALL, SETTINGS).best_score["valid_0"])


def with_categories(share, ordered=False):
    """Each rank has seen only some of the grades."""
    pandas = pytest.importorskip("pandas")
    rows = pandas.DataFrame(ROWS[share, 1:3], columns=["b", "c"])
    grades = np.array(list("uzvywx" if not ordered else "uvwxyz"))
    rows["grade"] = pandas.Categorical(
        grades[TARGET[share].astype(int) % 6], ordered=ordered
    )
    return rows


@pytest.mark.parametrize("shares", [UNEVEN, ONE_EMPTY], ids=["uneven", "one empty"])
@pytest.mark.parametrize("ordered", [False, True])
def test_categories_get_the_same_codes_on_every_rank(ordered, shares):
    def work(share, params):
        return train(params, with_categories(share, ordered), TARGET[share])

    booster = assert_pooled(work, shares, with_categories(ALL, ordered))
    assert booster.pandas_categorical == [list("uvwxyz")]


def test_further_training_keeps_the_codes_of_the_earlier_model():
    earlier = train(SETTINGS, with_categories(slice(600, None)), TARGET[600:])
    [known] = earlier.pandas_categorical

    def work(share, params):
        rows = lightgbm.Dataset(with_categories(share), TARGET[share])
        return lightgbm.train(params, rows, 1, init_model=earlier.__copy__())

    [categories] = in_group(work)[0].pandas_categorical
    assert categories[: len(known)] == known != sorted(categories)[: len(known)]


@pytest.mark.parametrize(
    ("change", "text"),
    [
        (
            lambda it: it[["c", "b", "grade"]],
            "order of the columns: rank 0 has ['b', 'c'",
        ),
        (lambda it: it[["b", "grade"]], "columns"),
        (lambda it: it.assign(grade=0), "categorical"),
    ],
)
def test_ranks_with_other_columns_are_named(change, text):
    def work(share, params):
        rows = with_categories(share)
        with raises(allhands.MismatchError, [1], text):
            train(params, change(rows) if share == UNEVEN[1] else rows, TARGET[share])

    in_group(work)


def test_the_first_of_many_columns_to_differ_is_shown():
    def work(share, params):
        names = [f"x{it}" for it in range(20)]
        if share == UNEVEN[2]:
            names[17:] = reversed(names[17:])
        text = "from index 17: rank 0 has ['x17', 'x18', 'x19'], but rank 2 has ['x19',"
        with raises(allhands.MismatchError, [2], text):
            train(params, np.tile(ROWS, 4), TARGET, feature_name=names)

    in_group(work)


def test_ordered_categories_need_one_order():
    def work(share, params):
        rows = with_categories(ALL, ordered=True)
        if share.start:
            rows["grade"] = rows.grade.cat.reorder_categories(list("zyxwvu"))
        with pytest.raises(
            allhands.MismatchError, match="'grade' have no common order"
        ):
            train(params, rows, TARGET)

    in_group(work)


def test_categories_cannot_be_text_on_one_rank_and_numbers_on_another():
    def work(share, params):
        rows = with_categories(ALL)
        if share.start:
            rows["grade"] = rows.grade.cat.rename_categories(range(6))
        with pytest.raises(allhands.MismatchError, match="'grade' are text on some"):
            train(params, rows, TARGET)

    in_group(work)


def test_a_group_without_any_row_is_refused():
    def work(_, params):
        with pytest.raises(allhands.InvalidInputError, match="0 rows on all ranks"):
            train(params, ROWS[:0], TARGET[:0])

    in_group(work)


def test_bins_that_each_rank_saved_alone_are_refused(tmp_path):
    for share in UNEVEN:
        rows = lightgbm.Dataset(ROWS[share], TARGET[share], params=SETTINGS)
        rows.save_binary(tmp_path / str(share.start))

    def work(share, params):
        with pytest.raises(allhands.MismatchError, match="found outside the block"):
            train(params, tmp_path / str(share.start), None)

    in_group(work)


def test_categories_that_each_rank_coded_alone_are_refused():
    pandas = pytest.importorskip("pandas")

    def built_alone(share):
        names = np.array([f"{it} up to {share.stop}" for it in range(6)])
        rows = pandas.DataFrame(
            {"d": pandas.Categorical(names[ROWS[:, 3].astype(int)])}
        )
        params = SETTINGS | {"pre_partition": True}
        return lightgbm.Dataset(rows, TARGET, params=params).construct()

    by_end = {share.stop: built_alone(share) for share in UNEVEN}

    def work(share, params):
        with pytest.raises(allhands.MismatchError, match="found outside the block"):
            lightgbm.train(params, by_end[share.stop])

    in_group(work)
