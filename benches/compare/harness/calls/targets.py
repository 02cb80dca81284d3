"""The project's targets for the speed of all calls."""

from ..plan import MIB, Cell
from .cases import Case
from .plan import LANGUAGES, MESSAGE_RATE

# The most that the geometric mean of a case's cells may be, over Open MPI's times.
MEAN_SHARES = {"shm": 0.55, "tcp": 0.65}


def target_share(case: Case, cell: Cell) -> float | None:
    """The most that we may take of the fastest peer's time."""
    if cell.collective == MESSAGE_RATE:
        return None
    return 1.05 if cell.size >= MIB and case.language is LANGUAGES["c"] else 1.0
