"""A job as it is drawn: each rank's steps, their inputs, and a check of each step's result."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TypeAlias

import numpy as np
from step import Array, Parts, Step

# Says what is wrong with a result, if anything is.
Check: TypeAlias = Callable[[Parts], str | None]


@dataclass
class Entry:
    program: str
    step: Step
    check: Check


class Job:
    def __init__(self, size: int) -> None:
        self.entries: list[list[Entry]] = [[] for _ in range(size)]
        self.inputs = bytearray()
        # The name of the program that is being drawn.
        self.program = ""

    def store(self, array: Array) -> tuple[int, int]:
        """Every input is aligned, so that a rank can use it where it lies in the file."""
        self.inputs += bytes(-len(self.inputs) % 16)
        self.inputs += array.tobytes()
        return len(self.inputs) - array.nbytes, len(self.inputs)

    def add(self, rank: int, step: Step, check: Check | None = None) -> None:
        self.entries[rank].append(Entry(self.program, step, check or exactly([])))

    def write(self, folder: Path) -> None:
        # An empty file could not be mapped.
        (folder / "inputs").write_bytes(self.inputs or b"\0")
        for rank, entries in enumerate(self.entries):
            lines = (json.dumps(vars(entry.step)) + "\n" for entry in entries)
            (folder / f"{rank}.steps").write_text("".join(lines))


def exactly(expected: list[Array]) -> Check:
    def check(parts: Parts) -> str | None:
        got, wanted = [*map(len, parts)], [part.nbytes for part in expected]
        if got != wanted:
            return f"its parts have {got} bytes, and should have {wanted}"
        for index, (part, right) in enumerate(zip(parts, expected, strict=True)):
            if part != right.tobytes():
                differs = np.frombuffer(part, np.uint8) != right.view(np.uint8)
                place = int(differs.argmax()) // right.itemsize
                found = np.frombuffer(part, right.dtype)[place]
                return f"element {place} of part {index} is {found}, and should be {right[place]}"
        return None

    return check


def nearly(expected: Array, tolerance: float) -> Check:
    """For a result that is rounded. All ranks that share this check must get the same bits."""
    seen: set[bytes] = set()

    def check(parts: Parts) -> str | None:
        if [*map(len, parts)] != [expected.nbytes]:
            return exactly([expected])(parts)
        seen.add(parts[0])
        error = np.abs(np.frombuffer(parts[0], expected.dtype) - expected)
        if not np.all(error <= tolerance):
            return f"it is off by {error.max()}, which is more than {tolerance}"
        return "another rank got other bits" if len(seen) > 1 else None

    return check
