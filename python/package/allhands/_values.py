"""Encodes Python objects as bytes and decodes them, for calls such as `broadcast_value`.

If one rank cannot encode or decode a value, the group fails, as for any bad argument, since other ranks
depend on the call. A point-to-point message that cannot be unpickled fails only its own receive.
"""

import io
import pickle
from collections.abc import Callable
from typing import Any, NoReturn

from ._errors import InvalidInputError, describe
from ._native import Handle


class _PlainUnpickler(pickle.Unpickler):
    """Unpickles another organisation's bytes, and refuses any that name code for us to run."""

    def find_class(self, module: str, name: str) -> NoReturn:
        raise pickle.UnpicklingError(
            f"a federated group carries only plain data, not {f'{module}.{name}'!r}"
        )


def encode(handle: Handle, call: str, value: object) -> bytes:
    try:
        data = pickle.dumps(value, 5)
    except Exception as error:  # noqa: BLE001 - an object may raise anything
        handle.refuse(call, f"cannot pickle the value: {describe(error)}")
    if handle.is_federated:
        # Otherwise each party that cannot read the value would be blamed for it.
        decode(handle, call, data)
    return data


def decode(handle: Handle, call: str, data: bytes) -> Any:
    try:
        return loader(handle)(data)
    except Exception as error:  # noqa: BLE001 - an object may raise anything
        handle.refuse(call, f"cannot unpickle a value: {describe(error)}")


def loader(handle: Handle) -> Callable[[bytes | memoryview], Any]:
    """The function that unpickles this group's values."""
    return _load_plain if handle.is_federated else pickle.loads


def dropped(source: int, tag: int, error: Exception) -> InvalidInputError:
    """The error for a message that cannot be unpickled. It has been taken, so the ranks are in step."""
    return InvalidInputError(
        f"what rank {source} sent with tag {tag} was dropped: "
        f"cannot unpickle it: {describe(error)}"
    )


def _load_plain(data: bytes | memoryview) -> Any:
    return _PlainUnpickler(io.BytesIO(data)).load()
