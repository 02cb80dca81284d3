"""Gives the categorical columns of pandas frames the same codes on every rank."""

from contextlib import suppress
from itertools import chain
from typing import Any

from .._errors import MismatchError
from . import _federated_names
from ._group import Group


def describe(frame: Any) -> dict[str, bool]:
    """Names the frame's categorical columns, and says which of them are ordered."""
    kinds = frame.dtypes.items()
    return {str(name): bool(it.ordered) for name, it in kinds if it.name == "category"}


def pool(
    group: Group, frame: Any, kinds: dict[str, bool], earlier: list[list[Any]] | None
) -> list[list[Any]]:
    """The categories of each column of `kinds`. A rank without rows passes no frame.

    `earlier` has the categories of the model that is being trained further. They keep their codes.
    """
    if group.is_federated:
        pooled = _federated_names.pool_categories(group.comm, frame, kinds)
    else:
        dtypes = [] if frame is None else frame.dtypes
        ours = [it.categories.tolist() for it in dtypes if it.name == "category"]
        by_column = zip(*filter(None, group.comm.all_gather_value(ours)), strict=True)
        pooled = list(map(_merge, kinds, kinds.values(), by_column))
    if earlier and len(earlier) == len(pooled):
        return [
            list(dict.fromkeys(chain(*it))) for it in zip(earlier, pooled, strict=True)
        ]
    return pooled


def _merge(name: str, is_ordered: bool, lists: tuple[list[Any], ...]) -> list[Any]:
    # If one rank has read "7" and another 7, one category would become two.
    if len({any(isinstance(it, str) for it in ours) for ours in lists if ours}) > 1:
        raise MismatchError(
            f"LightGBM in a group: the categories of the column {name!r} are text on some "
            "ranks, but not on others. Give the column the same type on every rank",
            range(len(lists)),
        )
    union = list(dict.fromkeys(chain(*lists)))
    # First try the order of each rank that has every category. Then try the sorted order, as pandas would.
    orders = [it for it in lists if len(it) == len(union)]
    with suppress(TypeError):
        orders.append(sorted(union))
    for order in orders:
        places = {category: place for place, category in enumerate(order)}
        if all(it == sorted(it, key=places.__getitem__) for it in lists):
            return order
    if is_ordered:
        raise MismatchError(
            f"LightGBM in a group: the ranks' ordered categories of the column {name!r} have "
            "no common order. Give the column the same `CategoricalDtype` on every rank",
            range(len(lists)),
        )
    return union
