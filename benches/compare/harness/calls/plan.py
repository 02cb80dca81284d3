"""What there is to measure: which calls, at which sizes, in which cases."""

from dataclasses import dataclass
from statistics import median

from ..plan import KIB, MIB, PEERS, Cell, Layout

# Each maps a name on the command line to what it stands for.
SIZES = {"16": 16, "4K": 4 * KIB, "64K": 64 * KIB, "1M": MIB, "16M": 16 * MIB}
LAYOUTS = {"shm2": Layout("shm", 2), "tcp2": Layout("tcp", 2), "shm4": Layout("shm", 4)}
SIZED_CALLS = {
    "ping_pong": "Ping-pong",
    "halo": "Halo exchange",
    "all_to_all": "All-to-all",
    "all_gather": "All-gather",
    "reduce_scatter": "Reduce-scatter",
    "all_reduce": "All-reduce",
    "reduce": "Reduce",
    "broadcast": "Broadcast",
}
MESSAGE_RATE, OBJECT = "message_rate", "object_round_trip"
CALLS = SIZED_CALLS | {
    MESSAGE_RATE: "Message in a stream",
    OBJECT: "Object's round trip",
}
# The size of a message in the stream. The object has a size of its own, and ignores this.
MESSAGE_BYTES = 8

CONTENDERS = {**PEERS, "allhands": "allhands", "numpy": "allhands", "mpi4py": "mpi4py"}


@dataclass(frozen=True)
class Language:
    title: str
    ours: str
    peers: tuple[str, ...]
    layouts: tuple[Layout, ...]
    calls: tuple[str, ...]

    @property
    def contenders(self) -> tuple[str, ...]:
        return self.ours, *self.peers


LANGUAGES = {
    "c": Language(
        "C",
        "allhands",
        peers=("openmpi", "intelmpi"),
        layouts=tuple(LAYOUTS.values()),
        calls=(*SIZED_CALLS, MESSAGE_RATE),
    ),
    "python": Language(
        "Python",
        "numpy",
        peers=("mpi4py",),
        layouts=(LAYOUTS["shm2"],),
        calls=(*SIZED_CALLS, OBJECT),
    ),
}


class CallCell(Cell):
    sample_seconds = 0.02
    # The first is dropped, and the other three have a median.
    fewest_bursts = 4

    def average(self, bursts: list[int]) -> float:
        return median(bursts)

    @property
    def calls_per_burst(self) -> int:
        """From 512 for the smallest sizes, which is 8 windows of the stream, down to 2."""
        return 32 * MIB // (self.size + 64 * KIB) + 1

    def admits(self, contender: str) -> bool:
        return any(
            contender in language.contenders
            and self.layout in language.layouts
            and self.collective in language.calls
            for language in LANGUAGES.values()
        )


def cells_of(layouts: list[str], calls: list[str], sizes: list[str]) -> list[CallCell]:
    chosen = [SIZES[size] for size in sizes]
    return [
        CallCell(LAYOUTS[layout], call, size)
        for layout in layouts
        for call in calls
        for size in (chosen if call in SIZED_CALLS else [MESSAGE_BYTES])
    ]
