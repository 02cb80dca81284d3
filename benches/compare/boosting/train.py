"""One rank of `compare.py`: RANK TABLE TURNS ADDRESS... Its last line is its report, as JSON."""

import hashlib
import json
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from itertools import count, product
from typing import Any

import allhands
import lightgbm
import numpy as np

ROUNDS = 50
SETTINGS = {
    "objective": "binary",
    "learning_rate": 0.3,
    "num_threads": 1,
    "force_col_wise": True,
    "verbosity": -1,
}

rank, turns, addresses = int(sys.argv[1]), int(sys.argv[3]), sys.argv[4:]
table = np.load(sys.argv[2])
held_out, pooled = table[::5], np.delete(table, np.s_[::5], axis=0)
is_late, few = pooled[:, -1] > 0, len(pooled) // 200
SPLITS = {
    "Evenly": [pooled[it::3] for it in range(3)],
    "By time of day": np.array_split(pooled[pooled[:, 2].argsort(kind="stable")], 3),
    "By class": [pooled[is_late], *np.array_split(pooled[~is_late], 2)],
    "1% against 99%": np.split(pooled, [few, 2 * few]),
}
# The namespace is our own. LightGBM cannot listen on a port again at once.
first_ports = count(20_000, 3)
report: dict[str, Any] = {}


@contextmanager
def own_sockets() -> Iterator[dict[str, Any]]:
    first = next(first_ports)
    machines = [f"{address}:{first + it}" for it, address in enumerate(addresses)]
    yield {
        "tree_learner": "data",
        "machines": machines,
        "local_listen_port": first + rank,
        "pre_partition": True,
    }


def new_booster(ours: Any, params: dict[str, Any]) -> lightgbm.Booster:
    params, features, labels = (
        SETTINGS | params,
        ours[:, :-1].copy(),
        ours[:, -1].copy(),
    )
    rows = lightgbm.Dataset(
        features, labels, categorical_feature=[5, 6, 7], params=params
    )
    return lightgbm.Booster(params, rows)


def auc(booster: lightgbm.Booster) -> float:
    scores, is_late = (
        np.asarray(booster.predict(held_out[:, :-1].copy())),
        held_out[:, -1] > 0,
    )
    on_time = np.sort(scores[~is_late])
    below = on_time.searchsorted(scores[is_late]) + on_time.searchsorted(
        scores[is_late], "right"
    )
    return float(below.mean() / 2 / len(on_time))


def take_turn(comm: allhands.Communicator, split: str, side: str) -> None:
    with (
        own_sockets()
        if side == "sockets"
        else allhands.lightgbm.network(comm) as params
    ):
        booster = new_booster(SPLITS[split][rank], params)
        comm.barrier()
        start = time.perf_counter()
        for _ in range(ROUNDS):
            booster.update()
        seconds = (time.perf_counter() - start) / ROUNDS
        comm.barrier()
        if side == "sockets":
            booster.free_network()
    if (key := f"{split}, {side}") not in report:
        trees = booster.model_to_string().split("end of trees")[0]
        report[key] = {
            "seconds": [],
            "auc": auc(booster),
            "model": hashlib.sha256(trees.encode()).hexdigest(),
        }
    report[key]["seconds"].append(seconds)


@contextmanager
def hub(address: str) -> Iterator[None]:
    options = ["-n", "3", "--listen", address, "--insecure"]
    command = [sys.executable, "-m", "allhands", "hub", *options]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
        try:
            yield
        finally:
            process.terminate()


def train_as_a_party() -> None:
    address = f"{addresses[0]}:7001"
    with (
        hub(address) if rank == 0 else nullcontext(),
        allhands.join(
            federated_server_address=address,
            federated_world_size=3,
            federated_rank=rank,
        ) as party,
    ):
        for split in SPLITS:
            take_turn(party, split, "hub")


def finish(event: str) -> None:
    print(json.dumps(report | {event: time.monotonic()}), flush=True)


def die() -> None:
    finish("killed")
    os.kill(os.getpid(), signal.SIGKILL)


def train_until_rank_1_dies(comm: allhands.Communicator) -> None:
    try:
        with allhands.lightgbm.network(comm) as params:
            booster = new_booster(SPLITS["Evenly"][rank], params)
            if rank == 1:
                threading.Timer(0.3, die).start()
            while True:
                booster.update()
    except allhands.RankLostError as error:
        assert error.ranks == [1]
        finish("raised")


address = f"{addresses[0]}:7000"
with (
    allhands.Coordinator(3, address) if rank == 0 else nullcontext(),
    allhands.join(coordinator=address, rank=rank, call_timeout=60) as comm,
):
    if rank == 0:
        alone = new_booster(pooled, {})
        for _ in range(ROUNDS):
            alone.update()
        report |= {"splits": list(SPLITS), "auc alone": auc(alone)}
    for turn, split in product(range(turns), SPLITS):
        for side in ["sockets", "allhands"][:: -1 if turn % 2 else 1]:
            take_turn(comm, split, side)
    train_as_a_party()
    train_until_rank_1_dies(comm)
