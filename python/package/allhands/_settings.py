"""Turns keyword settings into JSON, which the Rust crate reads and checks."""

import json
import os
from collections.abc import Mapping
from datetime import timedelta
from typing import SupportsIndex, TypeAlias

from ._errors import ConfigError

Setting: TypeAlias = str | float | SupportsIndex | timedelta | os.PathLike[str] | None
Layers: TypeAlias = tuple[list[tuple[str, str]], str]


def layers(variables: Mapping[str, str], settings: Mapping[str, Setting]) -> Layers:
    given = {key: _plain(key, it) for key, it in settings.items() if it is not None}
    return list(variables.items()), json.dumps(given)


def _plain(key: str, value: object) -> str | float:
    match value:
        case str() | bool():
            return value
        case SupportsIndex():
            return value.__index__()
        case float():
            # JSON has no infinity or NaN, so we pass those as text. The crate then refuses the
            # text, with an error that names the setting.
            return value if abs(value) < float("inf") else str(value)
        case timedelta():
            return value.total_seconds()
        case os.PathLike():
            return os.fsdecode(value)
    raise ConfigError(f"{key} cannot be of type {type(value).__name__}")
