"""LightGBM's modules without their types, since we use private parts that differ by release."""

from importlib import import_module
from typing import Any, TypeAlias

basic: Any = import_module("lightgbm.basic")
engine: Any = import_module("lightgbm.engine")
estimators: Any = import_module("lightgbm.sklearn")

Booster: TypeAlias = Any
Dataset: TypeAlias = Any
Params: TypeAlias = dict[str, Any]
