"""All-reduce, broadcast and their kin on NumPy arrays, with every failure turned into an
exception that names the rank at fault.

    with allhands.join() as comm:
        gradients = numpy.ones(1024, numpy.float32)
        comm.all_reduce(gradients)

Start that with `allhands run -n 4 -- python PROGRAM`. For PyTorch, see `allhands.torch`.
"""

from . import _native
from ._background import Pending, Transfer
from ._communicator import Communicator, Op, Origin, Stats, in_memory, join
from ._compressor import Compressor
from ._coordinator import Coordinator
from ._errors import (
    AbortedError,
    CancelledError,
    ConfigError,
    CoordinatorLostError,
    Error,
    InvalidInputError,
    JoinError,
    LinkLostError,
    MismatchError,
    RankLeftError,
    RankLostError,
    TimeoutError,
    UnsupportedError,
)
from ._sketch import Cuts, Quantiles, Sketch, Split

__version__ = _native.VERSION

__all__ = [
    "AbortedError",
    "CancelledError",
    "Communicator",
    "Compressor",
    "ConfigError",
    "Coordinator",
    "CoordinatorLostError",
    "Cuts",
    "Error",
    "InvalidInputError",
    "JoinError",
    "LinkLostError",
    "MismatchError",
    "Op",
    "Origin",
    "Pending",
    "Quantiles",
    "RankLeftError",
    "RankLostError",
    "Sketch",
    "Split",
    "Stats",
    "TimeoutError",
    "Transfer",
    "UnsupportedError",
    "in_memory",
    "join",
]
