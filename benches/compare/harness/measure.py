"""Times the contenders of one layout in interleaved rounds."""

import math
import sys
import time
from collections.abc import Collection
from contextlib import ExitStack

from . import HarnessError
from .group import Group
from .launch import Launcher
from .plan import PEERS, Cell
from .results import Times

# A peer that is both this far behind and this costly to time cannot be the one to beat.
HOPELESS_FACTOR = 2.0
COSTLY_SECONDS = 0.15
ROUNDS_FOR_THE_HOPELESS = 2

IDLE_PROBE_SECONDS = 0.2
IDLE_SHARE_OF_A_CORE = 0.05


class Sampler:
    """One contender in one cell."""

    def __init__(self, group: Group, cell: Cell) -> None:
        self.name = group.name
        self.microseconds: list[float] = []
        self._group, self._cell = group, cell
        self._bursts = 1
        self.sample_seconds = 0.0

    def warm_up(self) -> None:
        """Opens links, touches pages, and finds how many bursts fill a sample."""
        self._run()
        while self.sample_seconds < self._cell.sample_seconds / 2:
            self._run()

    def sample(self) -> None:
        nanoseconds = self._run()
        # Ranks that have just woken may share a core, and their caches are cold.
        settled = nanoseconds[len(nanoseconds) // 4 :]
        burst = self._cell.average(settled)
        self.microseconds.append(burst / self._cell.calls_per_burst / 1000)

    def _run(self) -> list[int]:
        cell, start = self._cell, time.monotonic()
        times = self._group.run(
            cell.collective, cell.size, cell.calls_per_burst, self._bursts
        )
        self.sample_seconds = time.monotonic() - start
        enough = math.ceil(self._bursts * cell.sample_seconds / self.sample_seconds)
        self._bursts = max(enough, cell.fewest_bursts)
        return times


def measure(
    launcher: Launcher, cells: list[Cell], contenders: Collection[str], rounds: int
) -> dict[Cell, Times]:
    with ExitStack() as stack:
        groups = []
        for name in contenders:
            if any(cell.admits(name) for cell in cells):
                groups.append(stack.enter_context(Group(name)))
                launcher.launch(groups[-1])
                groups[-1].await_ranks(launcher.layout.ranks)
        samplers = {
            cell: [Sampler(group, cell) for group in groups if cell.admits(group.name)]
            for cell in cells
        }
        for rivals in samplers.values():
            for sampler in rivals:
                sampler.warm_up()
        _check_that_idle_groups_sleep(groups)

        running = [
            rivals
            for cell, rivals in samplers.items()
            for _ in range(cell.samples_per_round)
        ]
        for number in range(rounds):
            if number == ROUNDS_FOR_THE_HOPELESS:
                running = [_without_the_hopeless(rivals) for rivals in running]
            for rivals in running:
                first = max(len(rival.microseconds) for rival in rivals) % len(rivals)
                for sampler in rivals[first:] + rivals[:first]:
                    sampler.sample()
            print(".", end="", file=sys.stderr, flush=True)
    return {
        cell: {sampler.name: sampler.microseconds for sampler in rivals}
        for cell, rivals in samplers.items()
    }


def _without_the_hopeless(rivals: list[Sampler]) -> list[Sampler]:
    peers = [sampler for sampler in rivals if sampler.name in PEERS]
    hopeless = [
        peer
        for peer in peers
        if peer.sample_seconds > COSTLY_SECONDS
        and any(
            min(peer.microseconds) > HOPELESS_FACTOR * max(other.microseconds)
            for other in peers
        )
    ]
    return [sampler for sampler in rivals if sampler not in hopeless]


def _check_that_idle_groups_sleep(groups: list[Group]) -> None:
    """One that did not would slow its rivals. A moment's tidying up is forgiven."""
    for _ in range(5):
        before = {group: group.cpu_seconds() for group in groups}
        time.sleep(IDLE_PROBE_SECONDS)
        allowance = IDLE_SHARE_OF_A_CORE * IDLE_PROBE_SECONDS
        groups = [g for g in groups if g.cpu_seconds() - before[g] > allowance]
        if not groups:
            return
    raise HarnessError(f"{groups[0].name} uses the processor while it is idle")
