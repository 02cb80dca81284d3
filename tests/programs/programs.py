"""Draws a job from a seed: its size and settings, and its programs.

Most programs are built to cross some of the thresholds that docs/testing.md lists.
"""

import random
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

import messages
import numpy as np
from group import Group
from job import Job, exactly
from reference import COLLECTIVES, MOVES, REDUCTIONS
from step import Step
from ways import Way

KIB, MIB = 1 << 10, 1 << 20
ALGORITHMS = [
    *["recursive_doubling", "halving_doubling", "ring", "two_level"],
    *["tree", "scatter_gather", "bruck"],
]


@dataclass
class Setup:
    size: int
    settings: dict[str, str] = field(default_factory=dict)
    # All ranks run on this machine, but the library takes them for hosts of this many ranks.
    ranks_per_host: int | None = None


# Together, these make the planner choose every algorithm.
FIRST_SETUPS = [
    Setup(3),
    Setup(10),
    Setup(4, ranks_per_host=2),
    Setup(5, {"streams": "3"}, ranks_per_host=1),
    Setup(2, {"transport": "tcp", "checksum": "true"}),
    Setup(3, {"reproducible": "true"}),
]


def draw_setup(seed: int) -> Setup:
    if seed < len(FIRST_SETUPS):
        return FIRST_SETUPS[seed]
    rng = random.Random(seed)
    choices = {
        "transport": "tcp",
        "checksum": "true",
        "streams": str(rng.randint(1, 4)),
        **rng.choice([{"reproducible": "true"}, {"algorithm": rng.choice(ALGORITHMS)}]),
    }
    settings = {key: value for key, value in choices.items() if rng.random() < 0.3}
    size = rng.choice([1, 2, 2, 3, 3, 4, 4, 5, 6, 7, 8, 9])
    return Setup(size, settings, rng.choice([None, None, 1, 2, 3]))


def draw_bytes(rng: random.Random) -> int:
    """Mostly a few bytes, since a fault in a large call usually shows in a small call too."""
    bits = rng.randint(0, rng.choice([6, 12, 12, 18]))
    return rng.choice([1 << bits, rng.randint(0, 1 << bits)])


def mixed(group: Group) -> None:
    """Any calls in any order. Many repeat an earlier call, whose steps the library remembers."""
    rng, earlier = group.rng, []
    for _ in range(80):
        match rng.randrange(20):
            case 0 | 1:
                count = rng.randint(1, 5 * group.size)
                if "send" in group.way.calls:
                    messages.exchange(group, [draw_bytes(rng) for _ in range(count)])
            case 2:
                rng.choice([messages.shift, messages.cancel])(group, draw_bytes(rng))
            case 3:
                group.wait()
            case 4 | 5 | 6 | 7 | 8 if earlier:
                group.collective(**rng.choice(earlier))
            case _:
                call = rng.choice(group.available(COLLECTIVES))
                earlier.append(group.draw_call(call, draw_bytes(rng)))
                group.collective(**earlier[-1])


def in_sub_groups(world: Group) -> None:
    """Mixed programs in a duplicate, or in the sub-groups of a split."""
    if "split" not in world.way.calls:
        return
    rng, is_split = world.rng, world.rng.random() < 0.8
    colors = [rng.randrange(2) if is_split else 0 for _ in world.ranks]
    # PyTorch keeps the order of the ranks.
    is_reordered = is_split and world.way.name != "torch"
    keys = [rng.randrange(3) if is_reordered else 0 for _ in world.ranks]
    ordered = sorted(world.ranks, key=keys.__getitem__)
    groups = [[r for r in ordered if colors[r] == it] for it in sorted(set(colors))]
    for members in groups:
        for place, rank in enumerate(members):
            step = Step("duplicate", groups=groups)
            if is_split:
                step = Step("split", color=colors[rank], key=keys[rank], groups=groups)
            seat = np.array([place, len(members)], np.uint64)
            world.job.add(rank, step, exactly([seat]))
        group = Group(world.job, world.way, rng, members)
        mixed(group)
        group.finish()
        for rank in members:
            world.job.add(rank, Step("close"))


def every_type(group: Group) -> None:
    """Every collective on every element type with every operator, in small calls."""
    for call in group.available([*REDUCTIONS, *MOVES]):
        for element in group.way.elements:
            for op in group.operators(call, element):
                length, root = group.rng.randint(1, 300), group.rng.choice(group.ranks)
                group.collective(call, element, length, op, root)
        group.wait()


def every_call(group: Group) -> None:
    """Every collective, and the longest sum of 16-bit floats that may take the short path."""
    for call in group.available(COLLECTIVES):
        group.collective(**group.draw_call(call, 300))
    group.collective("reduce", "float16", MIB // 2, "sum", 0)


def every_size(group: Group) -> None:
    """Calls and messages at each power of two up to 2 MiB, or less where the results would be large."""
    for nbytes in (1 << bits for bits in range(22)):
        other = group.rng.choice(group.available(COLLECTIVES))
        for call in "all_reduce", "broadcast", "all_gather", other:
            copies = group.size**2 if call.startswith("all_gather") else group.size
            if nbytes * copies <= 16 * MIB:
                group.collective(**group.draw_call(call, nbytes))
        if "send" in group.way.calls:
            messages.exchange(group, [nbytes, nbytes])
        group.wait()


def rooted_run(call: str | None, group: Group) -> None:
    """Over 1,024 calls with a root in a row, on inputs that are read-only wherever they may be."""
    rooted = [it for it in COLLECTIVES if it.startswith(("gather", "scatter"))]
    drawn = group.draw_call(call or group.rng.choice(group.available(rooted)), 0)
    group.hold_back(drawn["root"])
    for _ in range(1030):
        group.collective(**drawn | {"length": 1}, layout="read_only")


def backlog(group: Group) -> None:
    """A root makes more broadcasts than its links hold, or than the library runs at once."""
    drawn = group.draw_call("broadcast", 16 * KIB)
    root = drawn["root"]
    if group.way.name != "rust-async":
        group.hold_back(root)
        for _ in range(150):
            group.collective(**drawn)
        return
    # The others begin only when the root has started every call, however slow the machine is.
    go = [messages.Message(root, it, 0, np.ones(1, np.uint8)) for it in group.ranks]
    del go[root]
    for message in go:
        messages.receive(group, message, (root, 0), start=False)
    for _ in range(150):
        group.collective(**drawn, start=True)
    for message in go:
        messages.send(group, message, is_awaited=True)


def huge(group: Group) -> None:
    """One result that is larger than the processor's cache. It is left out where it would take long."""
    if group.size == 3:
        group.collective(**group.draw_call("all_gather", 11 * MIB))


PROGRAMS: dict[str, Callable[[Group], None]] = {
    "mixed": mixed,
    "in_sub_groups": in_sub_groups,
    "every_call": every_call,
    "every_type": every_type,
    "every_size": every_size,
    "broadcast_run": partial(rooted_run, "broadcast"),
    "reduce_run": partial(rooted_run, "reduce"),
    "rooted_run": partial(rooted_run, None),
    "backlog": backlog,
    "flood": messages.flood,
    "huge": huge,
    "mixed_again": mixed,
}
# The quick run leaves out the other programs after its first seed, since they depend little on the setup.
SHORT_PROGRAMS = ["mixed", "in_sub_groups", "every_call", "every_size"]


def draw_job(way: Way, seed: int, size: int, names: list[str]) -> Job:
    """A program is the same whether it is drawn alone or with the others."""
    job = Job(size)
    for job.program in names:
        world = Group(job, way, random.Random(f"{seed} {job.program}"), [*range(size)])
        PROGRAMS[job.program](world)
        world.finish()
    job.program = "the end"
    for rank in range(size):
        job.add(rank, Step("close"))
    return job
