"""Draws collective calls for the ranks of one group."""

import random
from typing import Any

import numpy as np
import reference
from job import Check, Job, exactly, nearly
from reference import COMPLEXES, ON_VALUES, REDUCTIONS
from step import LAYOUTS, Array, Step
from ways import Way

# Values are encoded a byte at a time, which is slow in a debug build.
MAX_VALUE_BYTES = 4096
# How many steps each lossy format has between 0 and 1.
COMPRESSIONS = {"bf16": 128, "int8": 127, "int4": 7}


class Group:
    def __init__(
        self, job: Job, way: Way, rng: random.Random, members: list[int]
    ) -> None:
        """`members` has the job's rank of each of this group's ranks."""
        self.job, self.way, self.rng, self.members = job, way, rng, members
        self.size, self.ranks = len(members), range(len(members))
        self.numbers = np.random.default_rng(rng.getrandbits(64))

    def add(
        self,
        rank: int,
        call: str,
        data: Array | None = None,
        check: Check | None = None,
        **fields: Any,
    ) -> None:
        """Adds a call, and draws the choices that each rank makes alone unless they are given."""
        may_start = call not in self.way.never_started
        drawn: dict[str, Any] = {
            "layout": self.rng.choice(LAYOUTS),
            "other_form": self.rng.random() < 0.5,
            "start": may_start and self.rng.random() < self.way.started,
        }
        if data is not None:
            drawn |= {"input": self.job.store(data), "element": data.dtype.name}
        self.job.add(self.members[rank], Step(call, **drawn | fields), check)

    def wait(self) -> None:
        for member in self.members:
            self.job.add(member, Step("wait"))

    def finish(self) -> None:
        """No rank goes on before all have finished every call so far."""
        self.wait()
        for member in self.members:
            self.job.add(member, Step("barrier"))

    def hold_back(self, leader: int) -> None:
        """Lets one rank run ahead, so that its links and queues fill up."""
        for member in set(self.members) - {self.members[leader]}:
            self.job.add(member, Step("pause", seconds=0.2))

    def available(self, calls: list[str]) -> list[str]:
        return [call for call in calls if call in self.way.calls]

    def operators(self, call: str, element: str) -> list[str]:
        ops = reference.operators(call, element) if call in REDUCTIONS else ["sum"]
        return [op for op in ops if op in self.way.operators]

    def draw_length(self, element: str, nbytes: int) -> int:
        """Thresholds are round numbers of bytes, so this is that many, or an element more or less."""
        return max(0, nbytes // np.dtype(element).itemsize + self.rng.randint(-1, 1))

    def draw_call(self, call: str, nbytes: int) -> dict[str, Any]:
        """The arguments for `collective`, for inputs of about `nbytes`."""
        element = self.rng.choice(self.way.elements)
        return {
            "call": call,
            "element": element,
            "length": self.draw_length(element, nbytes),
            "op": self.rng.choice(self.operators(call, element)),
            "root": self.rng.choice(self.ranks),
        }

    def collective(
        self, call: str, element: str, length: int, op: str, root: int, **fields: Any
    ) -> None:
        if call in ON_VALUES:
            element, length = "uint8", min(length, MAX_VALUE_BYTES)
        counts = [self._draw_counts(call, element, length, root, r) for r in self.ranks]
        is_uneven = call.endswith(("gather_v", "_value"))
        lengths = [
            sum(its) if its else self._draw_part(length) if is_uneven else length
            for its in counts
        ]
        if call.startswith("scatter"):
            lengths = [it * (rank == root) for rank, it in enumerate(lengths)]
        if call == "all_reduce_compressed":
            inputs = [2 * self.numbers.random(it, np.float32) - 1 for it in lengths]
            op, fields["compression"] = "sum", self.rng.choice([*COMPRESSIONS])
        else:
            purpose = op if call in REDUCTIONS else None
            inputs = [
                reference.draw(self.numbers, element, n, purpose) for n in lengths
            ]

        results = reference.results(call, inputs, counts, op, root)
        checks = [*map(exactly, results)]
        if call == "all_reduce_compressed":
            tolerance = 1.1 * self.size / COMPRESSIONS[fields["compression"]]
            checks = [nearly(results[0][0], tolerance)] * self.size
        for rank in self.ranks:
            sizes = {"counts": counts[rank], "lengths": [*map(len, results[rank])]}
            arguments = {"op": op, "root": root, **sizes, **fields}
            self.add(rank, call, inputs[rank], checks[rank], **arguments)

    def _draw_part(self, most: int) -> int:
        return self.rng.choice([0, most, self.rng.randint(0, most)])

    def _draw_counts(
        self, call: str, element: str, length: int, root: int, rank: int
    ) -> list[int]:
        """How a rank's input is cut into a part for each rank, if the call cuts it."""
        share, rest = divmod(length, self.size)
        if call.startswith("scatter") and rank != root:
            return []
        if call in ("scatter_v", "scatter_value", "all_to_all_v"):
            return [self._draw_part(share + 1) for _ in self.ranks]
        if call not in ("scatter", "reduce_scatter", "all_to_all"):
            return []
        if call == "all_to_all" or call in self.way.cut_evenly or element in COMPLEXES:
            rest = 0
        return [share + (receiver < rest) for receiver in self.ranks]
