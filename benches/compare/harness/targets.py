"""The project's targets for speed."""

from dataclasses import dataclass

from .plan import KIB, Cell, Layout

# At 8 B, at 4 KiB, and from 64 KiB up.
ALL_REDUCE_SHARES = {
    Layout("shm", 2): (1.5, 1.0, 0.6),
    Layout("tcp", 2): (1.2, 1.0, 0.9),
    Layout("shm", 4): (1.5, 1.0, 1.0),
    Layout("tcp", 4): (1.5, 1.0, 1.0),
}
# Broadcast and all-gather, from 64 KiB up.
OTHER_SHARE = 1.1
# `torch.distributed.all_reduce` on our backend beside Gloo, with default settings.
TORCH_SHARES = {Layout("shm", 2): 0.5}


def target_share(cell: Cell) -> float | None:
    """The most that the blocking handle may take of the fastest peer's time."""
    if cell.layout not in ALL_REDUCE_SHARES:
        return None
    if cell.collective != "all_reduce":
        return OTHER_SHARE if cell.size >= 64 * KIB else None
    tiny, small, large = ALL_REDUCE_SHARES[cell.layout]
    return large if cell.size >= 64 * KIB else {8: tiny, 4 * KIB: small}.get(cell.size)


@dataclass(frozen=True)
class Allowance:
    """How far an async handle may trail the blocking one. Either bound will do."""

    microseconds: float
    share: float

    def covers(self, extra_microseconds: float, ratio: float) -> bool:
        return extra_microseconds <= self.microseconds or ratio <= 1 + self.share

    def __str__(self) -> str:
        return f"{self.microseconds:g} µs or {self.share:.0%}"


HANDLE_ALLOWANCES = {"join_local": Allowance(3, 0.05), "join": Allowance(40, 0.10)}
