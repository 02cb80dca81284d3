"""All-reduce, broadcast and their kin on NumPy arrays, with every failure turned into an
exception that names the rank at fault.

    with allhands.join() as comm:
        gradients = numpy.ones(1024, numpy.float32)
        comm.all_reduce(gradients)

Start that with `allhands run -n 4 -- python PROGRAM`. For PyTorch, see `allhands.torch`,
and for LightGBM `allhands.lightgbm`.
"""

from . import _native
from . import lightgbm as lightgbm  # Not in `__all__`, where it would hide LightGBM.
from ._background import Pending
from ._communicator import Communicator, Op, Origin, in_memory, join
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
    NoRecipientError,
    OverloadedError,
    RankLeftError,
    RankLostError,
    TimeoutError,
    UnsupportedError,
)
from ._group_status import RankStatus, Status
from ._mean import Mean
from ._messages import ANY_SOURCE, ANY_TAG
from ._native import Transfer
from ._sampler import MicroBatch, Sampler
from ._sketch import Cuts, Quantiles, Sketch, Split
from ._stats import CallRecord, Stats
from ._status import MessageStatus
from ._training import Training

__version__ = _native.VERSION

__all__ = [
    "ANY_SOURCE",
    "ANY_TAG",
    "AbortedError",
    "CallRecord",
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
    "Mean",
    "MessageStatus",
    "MicroBatch",
    "MismatchError",
    "NoRecipientError",
    "Op",
    "Origin",
    "OverloadedError",
    "Pending",
    "Quantiles",
    "RankLeftError",
    "RankLostError",
    "RankStatus",
    "Sampler",
    "Sketch",
    "Split",
    "Stats",
    "Status",
    "TimeoutError",
    "Training",
    "Transfer",
    "UnsupportedError",
    "in_memory",
    "join",
]
