"""One line of a rank's program, and the record of its result."""

import struct
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import ml_dtypes  # noqa: F401 - it gives NumPy the type "bfloat16"
from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]
# A call's result: no part, one part, or a part from each rank.
Parts: TypeAlias = list[bytes]

LAYOUTS = ["plain", "read_only", "strided", "unaligned"]


@dataclass
class Step:
    call: str
    element: str = "uint8"
    # The first byte of the call's input in the job's file of inputs, and the byte after its last.
    input: tuple[int, int] = (0, 0)
    # How the buffers lie in memory. A buffer that the call must write is never read-only.
    layout: str = "plain"
    # Whether the call is left running until the next "wait" step.
    start: bool = False
    # Picks between two ways to make the same call, such as with an output or without.
    other_form: bool = False
    op: str = "sum"
    root: int = 0
    # How many elements of the input are for each rank.
    counts: list[int] = field(default_factory=list)
    # How many elements each part of the result has, for callers that must make room for it.
    lengths: list[int] = field(default_factory=list)
    # In a receive or a probe, `None` is the wildcard.
    peer: int | None = None
    tag: int | None = None
    # The source of the message that a "send_receive" takes.
    source: int = 0
    compression: str = ""
    color: int | None = None
    key: int | None = None
    # The ranks of every sub-group, which PyTorch needs on all ranks.
    groups: list[list[int]] = field(default_factory=list)
    seconds: float = 0.0


def words(*numbers: int) -> bytes:
    return struct.pack(f"{len(numbers)}Q", *numbers)


def record(number: int, parts: Parts) -> bytes:
    return b"".join([words(number, len(parts), *map(len, parts)), *parts])


def read_records(data: bytes) -> Iterator[tuple[int, Parts]]:
    """The number and the result of each step. A rank that was killed may have left half a record."""
    offset = 0
    while offset + 16 <= len(data):
        number, count = struct.unpack_from("2Q", data, offset)
        if offset + 16 + 8 * count > len(data):
            return
        lengths = struct.unpack_from(f"{count}Q", data, offset + 16)
        offset += 16 + 8 * count
        parts = [data[offset : (offset := offset + length)] for length in lengths]
        if offset <= len(data):
            yield number, parts
