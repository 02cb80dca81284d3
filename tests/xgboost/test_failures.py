"""Where XGBoost's server would hang, stock workers on our hub raise and say why."""

import signal
import time

import grpc  # type: ignore[import-untyped]
import numpy as np
import pytest
import tasks
from cluster import Cluster, Hub, WorkerError
from conftest import RANKS, WORLD_SIZE


def check_that_the_next_job_works(cluster: Cluster, hub: Hub) -> None:
    workers = [
        cluster.worker(hub.settings(rank), tasks.add, np.array([rank]))
        for rank in RANKS
    ]
    assert [worker.result().tolist() for worker in workers] == [[3]] * WORLD_SIZE


def test_killing_a_worker_makes_the_others_raise_within_five_seconds(
    cluster: Cluster,
) -> None:
    hub = cluster.hub(WORLD_SIZE, "--liveness-timeout", "2s")
    workers = [
        cluster.worker(hub.settings(rank), tasks.train, "rows", "hist", 10**6)
        for rank in RANKS
    ]
    hub.wait_for_log("job 1 has started")
    killed_at = time.monotonic()
    workers.pop(1).process.kill()
    for worker in workers:
        with pytest.raises(WorkerError, match="lost rank 1"):
            worker.result()
    assert time.monotonic() - killed_at < 5
    check_that_the_next_job_works(cluster, hub)


def test_a_frozen_worker_is_named(cluster: Cluster) -> None:
    hub = cluster.hub(WORLD_SIZE, "--liveness-timeout", "1s")
    signals = [None, None, signal.SIGSTOP]
    workers = [
        cluster.worker(hub.settings(r), tasks.add_until_signalled, signals[r])
        for r in RANKS
    ]
    for worker in workers[:2]:
        with pytest.raises(WorkerError, match="lost rank 2"):
            worker.result()
    check_that_the_next_job_works(cluster, hub)


def test_a_busy_worker_is_waited_for(cluster: Cluster) -> None:
    """It computes for longer than the frozen one above was given."""
    hub = cluster.hub(WORLD_SIZE, "--liveness-timeout", "1s")
    seconds = [0, 9, 0]
    workers = [
        cluster.worker(hub.settings(r), tasks.add_after_computing, seconds[r])
        for r in RANKS
    ]
    assert [worker.result().tolist() for worker in workers] == [[3]] * WORLD_SIZE
    hub.wait_for_log("has waited", "rank 1")


def test_a_worker_whose_grpc_closes_an_idle_connection_is_waited_for(
    cluster: Cluster,
) -> None:
    """XGBoost cannot shorten gRPC's idle time of 30 minutes, so gRPC itself plays rank 0."""
    hub = cluster.hub(2, "--liveness-timeout", "500ms", "--idle-timeout", "1s")
    options = [("grpc.client_idle_timeout_ms", 1000), ("grpc.enable_http_proxy", 0)]
    with grpc.insecure_channel(f"127.0.0.1:{hub.port}", options) as channel:
        worker = cluster.worker(hub.settings(1), tasks.add_after_computing, 0)
        all_reduce = channel.unary_unary(
            "/xgboost.collective.federated.Federated/Allreduce"
        )
        # The fields: a sequence number, one double, its type, and a sum.
        fields = b"\x1a\x08" + bytes(8) + b"\x20\x02\x28\x02"
        all_reduce(b"\x08\x00" + fields, timeout=60)
        hub.wait_for_log("has waited", "rank 0")
        all_reduce(b"\x08\x01" + fields, timeout=60)
    hub.wait_for_log("rank 0 came back")
    assert worker.result().tolist() == [1]


def test_workers_that_disagree_are_shown_both_calls(cluster: Cluster) -> None:
    hub = cluster.hub(WORLD_SIZE)
    lengths = [2, 2, 3]
    workers = [
        cluster.worker(hub.settings(r), tasks.add, np.ones(lengths[r])) for r in RANKS
    ]
    for worker in workers:
        with pytest.raises(
            WorkerError, match=r"ranks 0, 1 .*16 bytes.*rank 2 .*24 bytes"
        ):
            worker.result()
    check_that_the_next_job_works(cluster, hub)


def test_a_duplicate_rank_and_one_out_of_range_are_turned_away(
    cluster: Cluster,
) -> None:
    hub = cluster.hub(2)
    first = cluster.worker(hub.settings(0), tasks.add, np.array([1]))
    hub.wait_for_log("rank 0 arrived")
    with pytest.raises(WorkerError, match=r"duplicate rank.*rank 0"):
        cluster.worker(hub.settings(0), tasks.add, np.array([1])).result()
    with pytest.raises(WorkerError, match="rank 2 is out of range"):
        cluster.worker(
            hub.settings(2) | {"federated_world_size": 3}, tasks.add, np.ones(1)
        ).result()
    second = cluster.worker(hub.settings(1), tasks.add, np.array([2]))
    assert [first.result().tolist(), second.result().tolist()] == [[3], [3]]
