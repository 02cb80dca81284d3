"""Type annotations for the arrays that calls accept."""

from typing import Any, Protocol, TypeAlias, TypeVar

from numpy.typing import NDArray


class Buffer(Protocol):
    def __buffer__(self, flags: int, /) -> memoryview: ...


class DLPack(Protocol):
    def __dlpack__(self) -> Any: ...


Array: TypeAlias = NDArray[Any] | Buffer | DLPack
# An array that a call returns to its caller, with the type that was passed.
Given = TypeVar("Given", bound=Array)
