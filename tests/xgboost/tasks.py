"""What the stock workers do, each inside its communicator."""

import ctypes
import itertools
import os
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

import numpy as np
import xgboost as xgb
from numpy.typing import NDArray
from xgboost import collective
from xgboost.core import _LIB, _check_call

DIGITS = Path(__file__).parents[2] / "examples" / "data" / "digits.csv"
#: Uneven shares, since parties rarely hold equal ones.
ROW_BOUNDS = [0, 400, 1100, 1797]
COLUMN_BOUNDS = [0, 15, 40, 64]

Array = NDArray[Any]


@dataclass(frozen=True)
class Trained:
    model: bytes
    predictions: Array


def digits() -> tuple[Array, Array]:
    """The pixels of each image, and whether its digit is odd."""
    table = np.loadtxt(DIGITS, delimiter=",", skiprows=1, dtype=np.float32)
    return table[:, :-1], table[:, -1] % 2


def train(split: str, tree_method: str, rounds: int = 8) -> Trained:
    """Trains on this worker's share, then predicts every row."""
    rank = collective.get_rank()
    pixels, labels = digits()
    if split == "rows":
        rows = slice(*ROW_BOUNDS[rank : rank + 2])
        ours, everything = xgb.DMatrix(pixels[rows], labels[rows]), xgb.DMatrix(pixels)
    else:
        columns = pixels[:, slice(*COLUMN_BOUNDS[rank : rank + 2])]
        mode = xgb.core.DataSplitMode.COL
        ours = everything = xgb.DMatrix(
            columns, None if rank else labels, data_split_mode=mode
        )
    params = {
        "objective": "binary:logistic",
        "tree_method": tree_method,
        "max_depth": 4,
    }
    booster = xgb.train(params | {"nthread": 1}, ours, rounds)
    return Trained(bytes(booster.save_raw()), booster.predict(everything))


def add(values: Array) -> Array:
    return collective.allreduce(values, collective.Op.SUM)


def add_after_computing(seconds: float) -> Array:
    add(np.ones(1))
    time.sleep(seconds)
    return add(np.ones(1))


def add_until_signalled(signal_number: int | None) -> NoReturn:
    """Makes calls for ever. If given a signal, sends it to itself after the tenth."""
    for call in itertools.count():
        if call == 10 and signal_number:
            os.kill(os.getpid(), signal_number)
        add(np.ones(1))
    raise AssertionError


def add_64_mib() -> bool:
    """The stock half of `party.rs large`."""
    ramp = np.arange(16 << 20, dtype=np.uint32)
    size = collective.get_world_size()
    total = add(ramp + collective.get_rank())
    return bool(np.array_equal(total, size * ramp + sum(range(size))))


def gather(value: int) -> Array:
    """Only the C API has an all-gather."""
    everybodys = np.zeros(collective.get_world_size(), np.uint32)
    everybodys[collective.get_rank()] = value
    data, size = (
        ctypes.c_void_p(everybodys.ctypes.data),
        ctypes.c_size_t(everybodys.nbytes),
    )
    _check_call(_LIB.XGCommunicatorAllgather(data, size))
    return everybodys


def mixed() -> list[Any]:
    """The stock half of `party.rs mixed`. Both return the same list."""
    rank, ops = collective.get_rank(), collective.Op
    arithmetic = [ops.MAX, ops.MIN, ops.SUM]
    bitwise = [ops.BITWISE_AND, ops.BITWISE_OR, ops.BITWISE_XOR]
    results: list[Any] = []
    for dtype in ["f4", "f8", "i1", "i4", "i8", "u1", "u4", "u8"]:
        values = np.array([rank + 1, 7 - 2 * rank], dtype)
        for op in arithmetic if dtype[0] == "f" else arithmetic + bitwise:
            results.append(collective.allreduce(values, op).tolist())
    results.append(add(np.ones(0, np.float32)).tolist())
    results.append(gather(10 * rank).tolist())
    results += [
        collective.broadcast(40 + rank, root)
        for root in range(collective.get_world_size())
    ]
    return results
