"""What the workers that use PyTorch share. README.md beside this file specifies the work."""

import sys
import time
from collections.abc import Callable

import numpy as np
import torch

PERIOD = 1021


def ramp(first: float, step: float) -> torch.Tensor:
    return first + step * torch.arange(PERIOD, dtype=torch.float32)


def split_into_periods(values: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    whole = len(values) // PERIOD
    return values[: whole * PERIOD].view(whole, PERIOD), values[whole * PERIOD :]


def check(values: torch.Tensor, period: torch.Tensor) -> None:
    rows, rest = split_into_periods(values)
    if not (np.all(rows.numpy() == period.numpy()) and rest.equal(period[: len(rest)])):
        sys.exit("wrong result")


class Buffer:
    """Keeps its capacity from order to order, so that no timed call meets a new page."""

    def __init__(self) -> None:
        self.values = torch.empty(0)

    def filled(self, length: int, period: torch.Tensor) -> torch.Tensor:
        if len(self.values) < length:
            self.values = torch.empty(length)
        rows, rest = split_into_periods(self.values[:length])
        rows.copy_(period)
        rest.copy_(period[: len(rest)])
        return self.values[:length]


class Stopwatch:
    def __init__(self, wait_for_all: Callable[[], object]) -> None:
        self._wait_for_all = wait_for_all

    def start(self) -> int:
        self._wait_for_all()
        return time.monotonic_ns()

    def stop(self, start_ns: int) -> int:
        elapsed_ns = time.monotonic_ns() - start_ns
        self._wait_for_all()
        return elapsed_ns


def check_sums(values: torch.Tensor, world_size: int, calls: int) -> None:
    step = float(world_size**calls)
    check(values, ramp(step * (world_size + 1) / 2, step))
