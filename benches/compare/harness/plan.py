"""What there is to measure: which contenders meet in which cells."""

from dataclasses import dataclass
from statistics import fmean
from typing import ClassVar

KIB = 1 << 10
MIB = 1 << 20
FLOAT_BYTES = 4

SIZES = [8, 4 * KIB, 64 * KIB, MIB, 16 * MIB, 128 * MIB]
RANKS = [2, 4]
ROUNDS = 9
LINK_GBIT_PER_SECOND = 1
LARGEST_ON_LINK = LARGEST_FROM_PYTHON = 16 * MIB
# ResNet-18 with ten classes.
MODEL_BYTES = 11_181_642 * FLOAT_BYTES

# Each maps a name on the command line to a name in the tables.
COLLECTIVES = {
    "all_reduce": "All-reduce",
    "broadcast": "Broadcast",
    "all_gather": "All-gather",
}
STEPS = {"step": "Training step", "lone_step": "The same under `no_sync`"}
TRANSPORTS = {
    "shm": "shared memory",
    "tcp": "TCP",
    "link": f"two hosts, {LINK_GBIT_PER_SECOND} Gbit/s",
}
PEERS = {
    "openmpi": "Open MPI",
    "intelmpi": "Intel MPI",
    "gloo": "Gloo",
    "xgboost": "XGBoost",
    "nexar": "nexar",
}
VARIANTS = {
    "join_local": "`join_local`",
    "join": "`join`",
    "reproducible": "Reproducible",
}
FROM_PYTHON = {
    "numpy": "NumPy, allhands",
    "torch_allhands": "torch, allhands",
    "torch_gloo": "torch, Gloo",
}
CONTENDERS = {
    "allhands": "allhands",
    **VARIANTS,
    **PEERS,
    "bare": "Bare loop",
    **FROM_PYTHON,
}


@dataclass(frozen=True)
class Layout:
    transport: str
    ranks: int

    def __str__(self) -> str:
        return f"{self.ranks} ranks, {TRANSPORTS[self.transport]}"


@dataclass(frozen=True)
class Cell:
    layout: Layout
    collective: str
    size: int

    # A sample has enough bursts to meet both of these.
    sample_seconds: ClassVar[float] = 0.04
    fewest_bursts: ClassVar[int] = 1

    def average(self, bursts: list[int]) -> float:
        return fmean(bursts)

    @property
    def calls_per_burst(self) -> int:
        """Enough to hide the start of a burst, and too few for a sum to overflow."""
        return max(1, min(32, 16 * MIB // self.size))

    @property
    def samples_per_round(self) -> int:
        """A sample is one training step, and backends differ by less than steps do."""
        return 5 if self.collective in STEPS else 1

    def place(self) -> tuple[int, int, int]:
        """Sorts cells as the tables show them."""
        layout = self.layout
        return list(TRANSPORTS).index(layout.transport), layout.ranks, self.size

    def admits(self, contender: str) -> bool:
        transport, ranks = self.layout.transport, self.layout.ranks
        if self.collective in STEPS:
            return ranks == 2 and contender in ("torch_allhands", "torch_gloo")
        if contender in FROM_PYTHON:
            is_small = self.size <= LARGEST_FROM_PYTHON
            on_one_host = ranks == 2 and transport != "link"
            return self.collective == "all_reduce" and is_small and on_one_host
        if self.collective == "all_gather" and self.size % (ranks * FLOAT_BYTES):
            return False
        if transport == "link":
            worth_the_wait = (
                self.collective == "all_reduce" and self.size <= LARGEST_ON_LINK
            )
            is_absent = contender in ("intelmpi", "bare", "join", "join_local")
            return worth_the_wait and not is_absent
        if contender in VARIANTS:
            return self.collective == "all_reduce"
        if contender == "bare":
            return transport == "shm" or self.collective == "all_reduce"
        return transport == "tcp" or contender in ("allhands", "openmpi", "intelmpi")


def cells_of(layout: Layout, collectives: list[str], sizes: list[int]) -> list[Cell]:
    return [
        Cell(layout, collective, size)
        for collective in collectives
        for size in ([MODEL_BYTES] if collective in STEPS else sizes)
    ]


def size_label(size: int) -> str:
    for unit, name in (MIB, "MiB"), (KIB, "KiB"):
        if size % unit == 0:
            return f"{size // unit} {name}"
    return f"{size} B"
