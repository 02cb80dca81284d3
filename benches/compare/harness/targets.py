"""The project's targets for speed."""

from dataclasses import dataclass

from .plan import KIB, SIZES, Cell, Layout

# At each of the default sizes.
ALL_REDUCE_SHARES = {
    Layout("shm", 2): (1.0, 0.55, 0.5, 0.6, 0.4, 0.3),
    Layout("shm", 4): (1.0, 0.5, 0.5, 0.6, 0.5, 0.4),
    Layout("tcp", 2): (0.8,) * 6,
    Layout("tcp", 4): (0.8,) * 6,
}
# Where the bare loop misses one of those too, the most that we may take of that loop's time.
BARE_LOOP_MULTIPLE = 1.2
# `torch.distributed.all_reduce` on our backend beside Gloo, with default settings.
TORCH_SHARES = {Layout("shm", 2): 0.5}
# The same of 8 bytes, beside our own call from NumPy.
NUMPY_MULTIPLE = 4
# The most that the `join` handle may take of the blocking handle's time.
JOIN_MULTIPLES = {Cell(Layout("shm", 2), "all_reduce", 8): 3}


def target_share(cell: Cell) -> float | None:
    """The most that the blocking handle may take of the fastest peer's time."""
    if cell.collective == "all_reduce":
        shares = ALL_REDUCE_SHARES.get(cell.layout, ())
        return dict(zip(SIZES, shares, strict=False)).get(cell.size)
    if cell.layout != Layout("shm", 2):
        return None
    return 0.8 if cell.size >= 64 * KIB else {8: 1.0}.get(cell.size)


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
