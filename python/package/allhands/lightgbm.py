"""Trains stock LightGBM over an allhands group, in the place of its own sockets.

with allhands.join() as comm, allhands.lightgbm.network(comm) as params:
    rows = lightgbm.Dataset(my_features, my_labels)
    booster = lightgbm.train({"tree_learner": "data", **params}, rows)
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from . import _native
from ._communicator import Communicator
from ._errors import Error, describe_failure

__all__ = ["network"]


@contextmanager
def network(comm: Communicator) -> Iterator[dict[str, Any]]:
    """Makes `comm` LightGBM's network on this thread, and gives the parameters that it needs.

    Pass those to LightGBM, with a `tree_learner` of `data` or `voting`. Every rank must
    build the same data sets and train the same boosters within the block.

    If the group fails, LightGBM's call stops with a `LightGBMError`, and the block raises the
    group's `Error`. Any other exception that leaves the block aborts the group, since the
    other ranks would wait for this one. The block ends once every rank has reached its end.
    """
    from lightgbm.basic import _LIB  # type: ignore[attr-defined]

    _native.enter_lightgbm(comm._handle, _LIB._name)
    try:
        yield {"num_machines": comm.world_size, "pre_partition": True}
    except BaseException as exception:
        _native.exit_lightgbm()
        failure = None if isinstance(exception, Error) else describe_failure(exception)
        if failure and comm.world_size > 1 and not comm._handle.is_inherited:
            comm.abort(failure)
        raise
    _native.exit_lightgbm()
    # A rank that has stopped early must not take its model for the group's.
    comm.barrier()
