"""The types of what calls take as an array."""

from typing import TYPE_CHECKING, Any, Protocol, TypeAlias, TypeVar

import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:
    import typing_extensions

    # Results are of any dtype where an object's type does not tell.
    Scalar = typing_extensions.TypeVar("Scalar", bound=np.generic, default=Any)
else:
    Scalar = TypeVar("Scalar", bound=np.generic)


class Buffer(Protocol):
    def __buffer__(self, flags: int, /) -> memoryview: ...


class DLPack(Protocol):
    def __dlpack__(self) -> Any: ...


Array: TypeAlias = NDArray[Scalar] | Buffer | DLPack
# One that a call hands back.
Given = TypeVar("Given", bound=Array[Any])
