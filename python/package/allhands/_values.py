"""Encodes Python objects as bytes and decodes them, for calls such as `broadcast_value`.

If one rank cannot encode or decode a value, the group fails, as for any bad argument, since other ranks
depend on the call. A point-to-point message that cannot be unpickled fails only its own receive.
"""

import io
import pickle
from dataclasses import dataclass
from typing import Any, NoReturn

from . import _native
from ._errors import InvalidInputError, describe
from ._status import MessageStatus


class _PlainUnpickler(pickle.Unpickler):
    """Unpickles another organisation's bytes, and refuses any that name code for us to run."""

    def find_class(self, module: str, name: str) -> NoReturn:
        raise pickle.UnpicklingError(
            f"a federated group carries only plain data, not {f'{module}.{name}'!r}"
        )


@dataclass(frozen=True)
class Codec:
    handle: _native.Handle
    call: str

    def encode(self, value: object) -> bytes:
        try:
            data = pickle.dumps(value, protocol=5)
        except Exception as error:  # noqa: BLE001 - an object may raise anything
            self.handle.refuse(self.call, f"cannot pickle the value: {describe(error)}")
        if self.handle.is_federated:
            # Otherwise each party that cannot read the value would be blamed for it.
            self.decode(data)
        return data

    def decode(self, data: bytes | memoryview) -> Any:
        try:
            return self._load(data)
        except Exception as error:  # noqa: BLE001 - an object may raise anything
            self.handle.refuse(self.call, f"cannot unpickle a value: {describe(error)}")

    def decode_message(self, data: bytes | memoryview, status: MessageStatus) -> Any:
        """The whole message has been taken, so the ranks are in step even if this raises."""
        try:
            return self._load(data)
        except Exception as error:
            raise InvalidInputError(
                f"what rank {status.source} sent with tag {status.tag} was dropped: "
                f"cannot unpickle it: {describe(error)}"
            ) from error

    def _load(self, data: bytes | memoryview) -> Any:
        unpickler = _PlainUnpickler if self.handle.is_federated else pickle.Unpickler
        return unpickler(io.BytesIO(data)).load()
