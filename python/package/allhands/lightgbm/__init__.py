"""Trains stock LightGBM over an allhands group. The result is the model of all the ranks' rows.

with allhands.join() as comm, allhands.lightgbm.network(comm) as params:
    rows = lightgbm.Dataset(my_features, my_labels)
    booster = lightgbm.train(params, rows)
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from .. import _native
from .._communicator import Communicator
from .._errors import Error, describe_failure

__all__ = ["network"]


@contextmanager
def network(comm: Communicator) -> Iterator[dict[str, Any]]:
    """Makes `comm` LightGBM's network on this thread, and gives the parameters that it needs.

    Within the block, LightGBM takes its bins, categories, classes, first scores and metrics
    from the rows of all ranks. Every rank must build the same data sets, and train and
    evaluate the same boosters.

    In a federated group, whatever depends on a party's rows is sent only as a masked sum.
    What cannot be computed from sums raises an `UnsupportedError`.

    If the group fails, LightGBM's call stops, and the block raises the group's `Error`. Any
    other exception that leaves the block aborts the group, since the other ranks would wait
    for this one. The block ends once every rank has reached its end with the same models.
    """
    # These modules import LightGBM, which most users of the package do not have.
    from . import _group, _hooks
    from ._parameters import ONLY_IN_THE_BLOCK
    from ._private import basic

    params: dict[str, Any] = {"num_machines": comm.world_size, "pre_partition": True}
    if comm.world_size > 1:
        params["machines"] = ONLY_IN_THE_BLOCK
    _hooks.install()
    _native.enter_lightgbm(comm._handle, basic._LIB._name)
    try:
        with _group.entered(comm) as group:
            yield params
    except BaseException as exception:
        _native.exit_lightgbm()
        is_federated = comm._handle.is_federated
        failure = (
            None
            if isinstance(exception, Error)
            else describe_failure(exception, is_federated)
        )
        if failure and comm.world_size > 1 and not comm._handle.is_inherited:
            comm.abort(failure)
        raise
    _native.exit_lightgbm()
    # A rank that has stopped training early must not mistake its own model for the group's model.
    comm.barrier()
    group.compare_models()
