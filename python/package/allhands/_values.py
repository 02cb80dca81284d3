"""Python objects as bytes. A fault on one rank fails the group, like any bad argument."""

import io
import pickle
from dataclasses import dataclass
from typing import Any, NoReturn

from . import _native
from ._errors import describe


class _PlainUnpickler(pickle.Unpickler):
    """For another organisation's bytes, which must not name code for us to run."""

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
            return pickle.dumps(value, protocol=5)
        except Exception as error:  # noqa: BLE001 - an object may raise anything
            self.handle.refuse(self.call, f"cannot pickle the value: {describe(error)}")

    def decode(self, data: bytes | memoryview) -> Any:
        unpickler = _PlainUnpickler if self.handle.is_federated else pickle.Unpickler
        try:
            return unpickler(io.BytesIO(data)).load()
        except Exception as error:  # noqa: BLE001 - an object may raise anything
            self.handle.refuse(self.call, f"cannot unpickle a value: {describe(error)}")
