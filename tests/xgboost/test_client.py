"""Our client on XGBoost's server, and in one group with XGBoost's workers."""

import json

import pytest
import tasks
from cluster import Cluster, Server, WorkerError
from conftest import PARTY, RANKS, WORLD_SIZE, Authority


@pytest.fixture(params=["hub", "stock-server"])
def server(request: pytest.FixtureRequest, cluster: Cluster) -> Server:
    return (
        cluster.hub(WORLD_SIZE)
        if request.param == "hub"
        else cluster.stock_server(WORLD_SIZE)
    )


@pytest.mark.parametrize("secure", [False, True], ids=["plain", "tls"])
def test_every_call_works_on_the_stock_server(
    cluster: Cluster, ca: Authority, secure: bool
) -> None:
    server = cluster.stock_server(WORLD_SIZE, ca.server() if secure else None)
    settings = [
        server.settings(rank, ca.party(rank) if secure else None) for rank in RANKS
    ]
    parties = [cluster.party(its, PARTY, "everything") for its in settings]
    assert [party.result() for party in parties] == ["ok\n"] * WORLD_SIZE


def test_a_mixed_group_agrees(cluster: Cluster, server: Server) -> None:
    workers = [cluster.worker(server.settings(rank), tasks.mixed) for rank in (0, 2)]
    party = cluster.party(server.settings(1), PARTY, "mixed")
    # The ranks bring [1, 7], [2, 5] and [3, 3].
    arithmetic, bitwise = [[3, 7], [1, 3], [6, 15]], [[0, 1], [3, 7], [0, 1]]
    expected = (
        2 * arithmetic + 6 * (arithmetic + bitwise) + [[], [0, 10, 20], 40, 41, 42]
    )
    assert json.loads(party.result()) == expected
    assert [worker.result() for worker in workers] == [expected, expected]


def test_a_64_mib_all_reduce_works(cluster: Cluster, server: Server) -> None:
    workers = [
        cluster.worker(server.settings(rank), tasks.add_64_mib) for rank in (0, 2)
    ]
    assert cluster.party(server.settings(1), PARTY, "large").result() == "ok\n"
    assert all(worker.result() for worker in workers)


def test_our_abort_reaches_stock_workers(cluster: Cluster) -> None:
    hub = cluster.hub(2)
    worker = cluster.worker(hub.settings(0), tasks.add_until_signalled, None)
    hub.wait_for_log("rank 0 arrived")
    cluster.party(hub.settings(1), PARTY, "abort").result()
    with pytest.raises(WorkerError, match=r"rank 1.*the disk is full"):
        worker.result()


def test_a_party_that_does_not_trust_the_server_names_the_setting(
    cluster: Cluster, server: Server
) -> None:
    for rank in (0, 2):
        cluster.worker(server.settings(rank), tasks.mixed)
    party = cluster.party(server.settings(1), PARTY, "mixed", trusts=False)
    with pytest.raises(WorkerError, match="federated_trust_server"):
        party.result()
