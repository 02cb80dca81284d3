"""What the ranks that are written in Python share: the loop over the steps, and their buffers.

A rank's arguments are the job's folder and its number.
"""

import json
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
from step import Array, Step, record

# Waits for a call if need be, and returns the parts of its result as arrays or bytes.
Finish: TypeAlias = Callable[[], list[Any]]

FOLDER, RANK = Path(sys.argv[1]), int(sys.argv[2])
# The system maps it read-only, so a call that writes to a read-only input ends the process.
INPUTS = np.asarray(np.memmap(FOLDER / "inputs", np.uint8, "r"))


def room(step: Step, length: int) -> Array:
    """An array in the step's layout. It is filled with ones, so that a missing write shows."""
    itemsize = np.dtype(step.element).itemsize
    memory = np.ones(2 * length * itemsize + 1, np.uint8)
    first = 1 if step.layout == "unaligned" else 0
    array = memory[first : first + 2 * length * itemsize].view(step.element)
    return array[::2] if step.layout == "strided" else array[:length]


def given(step: Step, is_written: bool = False) -> Array:
    """The step's input in its layout."""
    stored = INPUTS[slice(*step.input)].view(step.element)
    if step.layout == "read_only" and not is_written:
        return stored
    array = room(step, len(stored))
    array[:] = stored
    return array


def is_written(step: Step, rank: int) -> bool:
    """Whether the call writes its result over this rank's input."""
    by_role = {"reduce": rank == step.root, "broadcast": rank != step.root}
    return by_role.get(
        step.call, step.call.startswith("all_reduce") or "scan" in step.call
    )


def interpret(begin: Callable[[Step], Finish]) -> None:
    started: list[tuple[int, Finish]] = []
    with open(FOLDER / f"{RANK}.results", "wb") as results:

        def write(number: int, finish: Finish) -> None:
            parts = [it if isinstance(it, bytes) else it.tobytes() for it in finish()]
            results.write(record(number, parts))
            results.flush()

        lines = (FOLDER / f"{RANK}.steps").read_text().splitlines()
        for number, line in enumerate(lines):
            step = Step(**json.loads(line))
            if step.call == "pause":
                time.sleep(step.seconds)
            while step.call == "wait" and started:
                write(*started.pop(0))
            if step.start:
                started.append((number, begin(step)))
            else:
                write(number, list if step.call in ("pause", "wait") else begin(step))
