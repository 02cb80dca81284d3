"""Measure the sketch beside XGBoost's: speed, memory and rank error.

Prints Markdown tables, and exits with 1 if a target is missed.
"""

import argparse
import json
import math
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import xgboost
from numpy.typing import NDArray

Floats: TypeAlias = NDArray[np.float32]

ROWS, COLUMNS, BINS = 1_000_000, 32, 256
LEAST_SPEEDUP = 4.0
MOST_ERROR_IN_BINS = 0.1


@dataclass(frozen=True)
class Sketched:
    """The processor time that a sketch took, and the cuts of its first column."""

    seconds: float
    cuts: Floats
    look_up_seconds: float = math.nan


@dataclass(frozen=True)
class Worker:
    """The program built from worker.rs."""

    program: Path

    def run(self, *args: object) -> dict[str, Any]:
        command = [str(arg) for arg in (self.program, *args)]
        report: dict[str, Any] = json.loads(subprocess.check_output(command))
        return report

    def sketch(self, values: Floats, weights: Floats | None, ranks: int) -> Sketched:
        with tempfile.TemporaryDirectory() as folder:
            files = []
            for name, array in (("values", values), ("weights", weights)):
                if array is not None:
                    files.append(Path(folder, name))
                    array.tofile(files[-1])
            report = self.run("cuts", values.shape[1], BINS, ranks, *files)
        cuts = report["cuts"]["values"][: report["cuts"]["pointers"][1]]
        return Sketched(
            report["seconds"],
            np.array(cuts, dtype=np.float32),
            report["look_up_seconds"],
        )


def xgboost_sketch(values: Floats, weights: Floats | None) -> Sketched:
    """Building a matrix sketches and bins; with `ref` it only bins."""
    settings: dict[str, Any] = {"weight": weights, "max_bin": BINS, "nthread": 1}
    start = time.process_time()
    matrix = xgboost.QuantileDMatrix(values, **settings)
    middle = time.process_time()
    rebuilt = xgboost.QuantileDMatrix(values, ref=matrix, **settings)
    seconds = (middle - start) - (time.process_time() - middle)
    pointers, cuts = rebuilt.get_quantile_cut()
    return Sketched(seconds, cuts[1 : pointers[1]])  # The first is the min value.


def rank_error(values: Floats, weights: Floats | None, cuts: Floats) -> float:
    """The furthest that a cut lies from its place in an exact sort, in bins."""
    order = np.argsort(values[:, 0])
    sorted_weights = np.ones(len(order)) if weights is None else weights[order]
    below = np.concatenate([[0.0], np.cumsum(sorted_weights, dtype=np.float64)])
    found = below[np.searchsorted(values[order, 0], cuts[:-1])]
    return float(np.abs(found / below[-1] * BINS - np.arange(1, BINS)).max())


def print_table(header: list[str], rows: list[list[str]]) -> None:
    for cells in [header, ["---"] * len(header), *rows]:
        print("|", " | ".join(cells), "|")
    print(flush=True)


def compare_speed(worker: Worker, repeats: int) -> bool:
    rng = np.random.default_rng(0)
    values = rng.standard_normal((ROWS, COLUMNS), dtype=np.float32)
    rows, speedups = [], []
    for name, weights in (("None", None), ("Uniform", rng.random(ROWS, np.float32))):
        # Taking turns spreads the machine's changes of pace over both sides.
        turns = [
            (
                worker.sketch(values, weights, 1).seconds,
                xgboost_sketch(values, weights).seconds,
            )
            for _ in range(repeats)
        ]
        ours, theirs = (
            values.size / 1e6 / statistics.median(side) for side in zip(*turns)
        )
        speedups.append(ours / theirs)
        rows.append([name, f"{ours:.1f}", f"{theirs:.1f}", f"{ours / theirs:.1f}"])
    print_table(
        ["Weights", "allhands, M values/s", "XGBoost, M values/s", "Ratio"], rows
    )
    return bool(speedups[0] >= LEAST_SPEEDUP)


def measure_look_up(worker: Worker, repeats: int) -> None:
    values = np.random.default_rng(0).standard_normal((ROWS, COLUMNS), dtype=np.float32)
    turns = [worker.sketch(values, None, 1).look_up_seconds for _ in range(repeats)]
    print(f"Look-up: {statistics.median(turns) / values.size * 1e9:.1f} ns a value\n")


def measure_memory(worker: Worker) -> bool:
    sizes = [ROWS // 10, ROWS, ROWS * 10]
    peaks: list[int] = [
        worker.run("memory", COLUMNS, BINS, rows)["bytes"] for rows in sizes
    ]
    cells = [f"{peak / 2**20:.1f}" for peak in peaks]
    print_table(
        ["Rows", *(f"{rows:,}" for rows in sizes)], [["Peak memory, MiB", *cells]]
    )
    return peaks[2] / peaks[1] <= math.log(sizes[2]) / math.log(sizes[1])


def compare_error(worker: Worker) -> bool:
    rng = np.random.default_rng(1)
    normal = rng.standard_normal((ROWS, 1), dtype=np.float32)
    shifts = (np.arange(ROWS) * 64 // ROWS).astype(np.float32).reshape(-1, 1)
    inputs: dict[str, tuple[Floats, Floats | None]] = {
        "Normal": (normal, None),
        "Heavy-tailed (Cauchy)": (
            rng.standard_cauchy((ROWS, 1)).astype(np.float32),
            None,
        ),
        "Sorted": (np.sort(normal, axis=0), None),
        "Weighted (exponential)": (normal, rng.standard_exponential(ROWS, np.float32)),
        "A range for each rank": (normal + 3 * shifts, None),
    }
    rows, worst = [], 0.0
    for name, (values, weights) in inputs.items():
        sketches = [worker.sketch(values, weights, ranks) for ranks in (1, 4, 64)]
        sketches.append(xgboost_sketch(values, weights))
        errors = [rank_error(values, weights, sketched.cuts) for sketched in sketches]
        worst = max(worst, *errors[:-1])
        rows.append([name, *(f"{error:.3f}" for error in errors)])
    print_table(["Input", "1 rank", "4 ranks", "64 ranks", "XGBoost, 1 process"], rows)
    return worst <= MOST_ERROR_IN_BINS


def main() -> int:
    parser = argparse.ArgumentParser("benches/compare/run sketch", description=__doc__)
    parser.add_argument("worker", type=Path, help=argparse.SUPPRESS)
    parser.add_argument(
        "--repeats", type=int, default=3, help="timings to take the median of"
    )
    args = parser.parse_args()
    worker = Worker(args.worker)

    print(f"XGBoost {xgboost.__version__}, {BINS} bins, one thread\n")
    met = {
        "speed": compare_speed(worker, args.repeats),
        "memory": measure_memory(worker),
        "rank error": compare_error(worker),
    }
    measure_look_up(worker, args.repeats)
    missed = [target for target, held in met.items() if not held]
    if missed:
        print("missed:", ", ".join(missed), file=sys.stderr)
    return 1 if missed else 0


if __name__ == "__main__":
    sys.exit(main())
