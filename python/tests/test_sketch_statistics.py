"""A column's count, missing count, mean and deviation, and what a federated group withholds."""

import pickle
import re
from concurrent.futures import ThreadPoolExecutor

import allhands
import numpy as np
import pytest
from support import COMMAND, on_threads, started

pd = pytest.importorskip("pandas")

START = np.datetime64("2024-05-01T12:00", "us")
SECOND = np.timedelta64(1, "s")


def patients():
    random = np.random.default_rng(0)
    blood = 1e9 + np.sort(random.normal(size=300))
    blood[::50] = np.nan
    return pd.DataFrame(
        {
            "name": [f"Patient {row}" for row in range(300)],
            "ward": ["burns" if row % 30 == 0 else "general" for row in range(300)],
            "blood": blood,
            "at": START + np.arange(300) * SECOND,
        }
    )


def quantiles_of_a_third(comm):
    sketch = allhands.Sketch(4)
    sketch.push(patients()[100 * comm.rank :][:100])
    return sketch.quantiles(comm)


def assert_has_statistics(quantiles):
    blood = patients()["blood"] - 1e9
    assert (quantiles.count("blood"), quantiles.missing("blood")) == (294, 6)
    assert quantiles.mean("blood") - 1e9 == pytest.approx(blood.mean(), abs=2e-7)
    assert quantiles.deviation("blood") == pytest.approx(blood.std(ddof=0), rel=1e-10)
    assert quantiles.mean("at") == START + np.timedelta64(149_500, "ms")
    assert quantiles.deviation("at") / SECOND == pytest.approx(np.arange(300).std())
    assert (quantiles.count("ward"), quantiles.mean("ward")) == (300, None)


def test_ranks_get_the_statistics_of_the_whole_table():
    for quantiles in on_threads(3, quantiles_of_a_third):
        assert_has_statistics(pickle.loads(pickle.dumps(quantiles)))
        assert quantiles.count("name") == 300
        for ask in "count", "missing", "mean", "deviation":
            assert [getattr(quantiles, ask)(column) for column in (-1, 4)] == [None] * 2


def test_federated_parties_get_no_rare_name_and_no_rows_value(tmp_path):
    def party(rank):
        with allhands.join(
            federated_server_address=address,
            federated_world_size=3,
            federated_rank=rank,
            federated_transcript_path=str(tmp_path / f"{rank}.jsonl"),
        ) as comm:
            assert comm._handle.federated_min_rows == 10
            return quantiles_of_a_third(comm)

    with started(*COMMAND, "hub", "-n", 3, "--listen", "127.0.0.1:0") as hub:
        lines = (re.search(r"127\.0\.0\.1:\d+", line) for line in hub.stdout)
        address = next(filter(None, lines))[0]
        with ThreadPoolExecutor(3) as pool:
            results = list(pool.map(party, range(3)))

    blood = patients()["blood"].dropna().to_numpy()
    for rank, quantiles in enumerate(results):
        assert_has_statistics(quantiles)
        cuts = quantiles.cuts()
        assert cuts == results[0].cuts()
        assert cuts.categories("ward") == ["burns", "general"]
        assert (cuts.categories("name"), quantiles.missing("name")) == ([], 300)
        bins = cuts.bin(patients())
        assert (bins[:, 0] == -1).all()
        rows = np.bincount(bins[:, 2] + 1)[1:]
        assert len(rows) > 15 and rows.min() >= 10
        transcript = (tmp_path / f"{rank}.jsonl").read_text()
        assert b"blood".hex() in transcript and b"Patient".hex() not in transcript
        assert not any(value.tobytes().hex() in transcript for value in blood)
