"""Times all-reduces and training through our hub and through XGBoost's federated server.

Prints Markdown tables, and exits with 1 if a target is missed.
"""

import argparse
import ctypes
import statistics
import sys
import time
from collections.abc import Callable

import numpy as np
import tasks
from cluster import TARGET, Cluster, Server
from xgboost import collective
from xgboost.core import _LIB, _check_call

RELEASE = TARGET / "release"
#: Bytes, and how many calls of that size are timed.
SIZES = {
    8: 600,
    4 << 10: 600,
    64 << 10: 300,
    256 << 10: 100,
    1 << 20: 30,
    4 << 20: 8,
    16 << 20: 4,
}
TRAINING_PARTIES = 3
TRAINING_ROUNDS = 50
THEIRS, OURS = "XGBoost's workers, our hub", "Our client and hub"
#: The most time that each may take, as a share of XGBoost's own.
TARGETS = {THEIRS: 1.0, OURS: 0.5}

#: Given a server, the seconds that each party measured for each row of a table.
Parties = Callable[[Cluster, Server], list[list[float]]]


def time_all_reduces() -> list[float]:
    """The loop of party.rs. It calls the C API, since the Python wrapper copies every buffer."""
    float32, size = 1, collective.get_world_size()

    def mean_seconds(values: tasks.Array, calls: int) -> float:
        data, length = ctypes.c_void_p(values.ctypes.data), ctypes.c_size_t(values.size)
        operation = int(collective.Op.SUM)
        start = time.perf_counter()
        for _ in range(calls):
            _check_call(_LIB.XGCommunicatorAllreduce(data, length, float32, operation))
        return (time.perf_counter() - start) / calls

    seconds = []
    for size_bytes, calls in SIZES.items():
        values = np.full(size_bytes // 4, collective.get_rank() + 1, np.float32)
        mean_seconds(values, 1)
        assert np.all(values == size * (size + 1) / 2), "wrong sum"
        values.fill(0)
        mean_seconds(values, calls // 4 + 1)
        seconds.append(mean_seconds(values, calls))
    return seconds


def time_training() -> list[float]:
    seconds = []
    for split in ["rows", "columns"]:
        start = time.perf_counter()
        tasks.train(split, "hist", TRAINING_ROUNDS)
        seconds.append(time.perf_counter() - start)
    return seconds


def stock_workers(task: Callable[[], list[float]]) -> Parties:
    def run(cluster: Cluster, server: Server) -> list[list[float]]:
        workers = [
            cluster.worker(server.settings(r), task) for r in range(server.world_size)
        ]
        return [worker.result() for worker in workers]

    return run


def our_parties(cluster: Cluster, server: Server) -> list[list[float]]:
    program = RELEASE / "examples" / "federated_timer"
    plan = [f"{size}:{calls}" for size, calls in SIZES.items()]
    parties = [
        cluster.party(server.settings(r), program, *plan)
        for r in range(server.world_size)
    ]
    return [[float(line) for line in party.result().split()] for party in parties]


def compare(
    rows: list[str],
    world_size: int,
    repeats: int,
    stock: Parties,
    on_hub: dict[str, Parties],
) -> list[str]:
    """Prints a table, and returns the targets missed.

    The set-ups take turns, so that a noisy minute slows all alike.
    """
    baseline = "XGBoost's workers and server"
    runs: dict[str, list[tasks.Array]] = {name: [] for name in [baseline, *on_hub]}
    for _ in range(repeats):
        for name, parties in ({baseline: stock} | on_hub).items():
            with Cluster(RELEASE / "allhands", echo=False) as cluster:
                start = cluster.stock_server if name == baseline else cluster.hub
                runs[name].append(np.max(parties(cluster, start(world_size)), axis=0))

    print(
        f"\n| {world_size} parties | {' | '.join(runs)} |\n|---|{'---:|' * len(runs)}"
    )
    missed = []
    for index, row in enumerate(rows):
        theirs, *ours = (
            statistics.median(run[index] for run in its) for its in runs.values()
        )
        cells = [f"{duration(mine)} ({mine / theirs:.2f})" for mine in ours]
        print(f"| {row} | {duration(theirs)} | {' | '.join(cells)} |")
        missed += [
            f"{name}, {row}: {mine / theirs:.2f} is over {TARGETS[name]}"
            for name, mine in zip(on_hub, ours)
            if mine / theirs > TARGETS[name]
        ]
    return missed


def duration(seconds: float) -> str:
    return f"{seconds:.3g} s" if seconds >= 0.9995 else f"{seconds * 1e3:.3g} ms"


def label(size_bytes: int) -> str:
    unit = max(0, size_bytes.bit_length() - 1) // 10
    return f"{size_bytes >> 10 * unit} {['B', 'KiB', 'MiB'][unit]}"


def main() -> None:
    parser = argparse.ArgumentParser(
        "benches/compare/run federated", description=__doc__
    )
    parser.add_argument("-n", type=int, default=2, help="parties in the all-reduces")
    parser.add_argument(
        "--repeats", type=int, default=5, help="runs of which to take the median"
    )
    options = parser.parse_args()

    reducing, training = stock_workers(time_all_reduces), stock_workers(time_training)
    sizes = [label(size) for size in SIZES]
    missed = compare(
        sizes,
        options.n,
        options.repeats,
        reducing,
        {THEIRS: reducing, OURS: our_parties},
    )
    splits = ["Training by rows", "Training by columns"]
    missed += compare(
        splits, TRAINING_PARTIES, options.repeats, training, {THEIRS: training}
    )
    if missed:
        sys.exit("\n".join(["Targets missed:", *missed]))


if __name__ == "__main__":
    main()
