"""Type annotations for the arrays that calls accept."""

from typing import Any, Protocol, TypeAlias, TypeVar

from numpy.typing import NDArray


class Buffer(Protocol):
    def __buffer__(self, flags: int, /) -> memoryview: ...


class DLPack(Protocol):
    def __dlpack__(self) -> Any: ...


Array: TypeAlias = NDArray[Any] | Buffer | DLPack
# One that a call hands back.
Given = TypeVar("Given", bound=Array)
