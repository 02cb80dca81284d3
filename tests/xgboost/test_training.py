"""Stock workers train through our hub as they do through XGBoost's own server."""

import functools

import numpy as np
import pytest
import tasks
from cluster import Cluster, Server
from conftest import ALLHANDS, RANKS, WORLD_SIZE, Authority
from tasks import Trained


def train(
    cluster: Cluster,
    server: Server,
    split: str,
    method: str,
    ca: Authority | None = None,
) -> list[Trained]:
    settings = [server.settings(rank, ca.party(rank) if ca else None) for rank in RANKS]
    workers = [cluster.worker(its, tasks.train, split, method) for its in settings]
    return [worker.result() for worker in workers]


@functools.cache
def through_the_stock_server(split: str, method: str) -> Trained:
    with Cluster(ALLHANDS) as cluster:
        return train(cluster, cluster.stock_server(WORLD_SIZE), split, method)[0]


def check(results: list[Trained], split: str, method: str) -> None:
    assert len({result.model for result in results}) == 1
    expected = through_the_stock_server(split, method).predictions
    # The stock server adds in order of arrival, and only a split by rows adds floats.
    tolerance = 1e-6 if split == "rows" else 0
    for result in results:
        np.testing.assert_allclose(result.predictions, expected, rtol=0, atol=tolerance)
    assert np.mean((expected > 0.5) == tasks.digits()[1]) > 0.95


@pytest.mark.parametrize("secure", [False, True], ids=["plain", "tls"])
@pytest.mark.parametrize("method", ["hist", "approx"])
@pytest.mark.parametrize("split", ["rows", "columns"])
def test_models_match_the_stock_servers(
    cluster: Cluster, ca: Authority, split: str, method: str, secure: bool
) -> None:
    if secure:
        hub = cluster.hub(WORLD_SIZE, "--tie-ranks", tls=ca.server())
    else:
        hub = cluster.hub(WORLD_SIZE)
    check(train(cluster, hub, split, method, ca if secure else None), split, method)


def test_jobs_in_a_row_repeat_to_the_bit(cluster: Cluster) -> None:
    hub = cluster.hub(WORLD_SIZE)
    first = train(cluster, hub, "rows", "hist")
    check(train(cluster, hub, "columns", "approx"), "columns", "approx")
    again = train(cluster, hub, "rows", "hist")
    check(again, "rows", "hist")
    assert first[0].model == again[0].model
