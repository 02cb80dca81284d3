"""Wraps the parts of LightGBM's Python package that would look at one rank's rows alone.

LightGBM has no extension points for this. The wrappers are installed when the first block begins.
On a thread that is not in a block, they call LightGBM's own functions.
"""

import inspect
import threading
from collections.abc import Callable
from functools import cache, wraps
from typing import Any

from .._errors import UnsupportedError
from . import _boosters, _datasets, _estimators, _metrics, _quantile_loss
from ._group import Group, current
from ._parameters import ONLY_IN_THE_BLOCK, Settings, replace
from ._private import Booster, basic, engine, estimators

_Function = Callable[..., Any]
_installing = threading.Lock()


def install() -> None:
    with _installing:
        _install_once()


@cache
def _install_once() -> None:
    booster = basic.Booster
    _wrap_method(basic.Dataset, "_lazy_init", _datasets.build)
    _wrap_method(booster, "__init__", _boosters.create, _create_alone)
    _wrap_method(booster, "update", _boosters.update)
    _wrap_method(booster, "reset_parameter", _boosters.reset_parameter)
    _wrap_method(booster, "refit", _boosters.refit, _refit_alone)
    # These methods are replaced outside a block too, since a booster with a quantile objective still
    # needs our scores there.
    always: dict[str, _Function] = {
        "add_valid": _boosters.add_valid,
        "_Booster__inner_eval": _metrics.evaluate,
        "rollback_one_iter": _quantile_loss.roll_back,
        "free_dataset": _boosters.free_dataset,
    }
    for name, method in always.items():
        _wrap_method(booster, name, in_group=method, alone=method)
    _wrap_function(engine, "_make_n_folds", _datasets.make_folds)
    if estimators.SKLEARN_INSTALLED:
        for name, replacement in _estimators.REPLACEMENTS.items():
            _wrap_function(estimators, name, replacement)


def _wrap_function(module: Any, name: str, in_group: _Function) -> None:
    original = getattr(module, name)

    def wrapper(*arguments: Any, **options: Any) -> Any:
        if group := current():
            return in_group(group, original, *arguments, **options)
        return original(*arguments, **options)

    setattr(module, name, wrapper)


def _wrap_method(
    kind: type, name: str, in_group: _Function, alone: _Function | None = None
) -> None:
    """Replaces a method with `in_group` inside a block, and with `alone`, if given, outside a block.

    A replacement gets the group, the original method, the object, and all arguments by name.
    """
    original = getattr(kind, name)
    signature = inspect.signature(original)

    @wraps(original)
    def wrapper(self: Any, *arguments: Any, **options: Any) -> Any:
        group = current()
        replacement = in_group if group else alone
        if replacement is None:
            return original(self, *arguments, **options)
        bound = signature.bind(self, *arguments, **options)
        bound.apply_defaults()
        del bound.arguments["self"]
        extra = bound.arguments.pop("kwargs", {})
        return replacement(group, original, self, **bound.arguments, **extra)

    setattr(kind, name, wrapper)


def _is_for_a_group(settings: Settings) -> bool:
    """Whether these are the parameters that `network` gives, with no `machines` for LightGBM's sockets."""
    if machines := settings.get("machines"):
        return machines == ONLY_IN_THE_BLOCK
    return settings.number("num_machines", 1) > 1 and settings.is_on("pre_partition")


def _create_alone(
    _: Group | None, original: _Function, booster: Booster, **given: Any
) -> None:
    if given["train_set"] is not None and _is_for_a_group(Settings(given["params"])):
        raise UnsupportedError(
            "LightGBM has the parameters of a group, but this thread is not in the block of "
            "`allhands.lightgbm.network`, so it would train on this rank's rows alone. "
            "If that is meant, leave out the parameters that the block gives"
        )
    original(booster, **given)


def _refit_alone(
    _: Group | None, original: _Function, booster: Booster, **given: Any
) -> Any:
    """A group's model may be refitted to local rows, though it has the group's parameters."""
    if _is_for_a_group(Settings(booster.params)):
        given["dataset_params"] = replace(given["dataset_params"], {"num_machines": 1})
    return original(booster, **given)
