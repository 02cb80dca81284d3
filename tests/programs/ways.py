"""The ways into the library, and what a program may ask of each."""

from dataclasses import dataclass, replace

from reference import COLLECTIVES, COMPLEXES, FLOATS, INTEGERS, ON_VALUES, OPERATORS

MESSAGES = {"send", "receive", "probe", "cancel", "send_value", "receive_value"}
SUB_GROUPS = {"split", "duplicate"}


@dataclass(frozen=True)
class Way:
    name: str
    # The Python file that runs a rank. Without one, it is the Rust example.
    script: str | None
    calls: frozenset[str]
    # The seeds of the quick run.
    quick_seeds: tuple[int, ...]
    # The share of the calls that are left running, among those that need not be.
    started: float = 0.0
    never_started: frozenset[str] = frozenset()
    elements: tuple[str, ...] = (*INTEGERS, *FLOATS)
    operators: frozenset[str] = frozenset(OPERATORS)
    # The calls that can cut a buffer only into equal parts.
    cut_evenly: frozenset[str] = frozenset()


RUST = Way(
    "rust-blocking",
    None,
    frozenset({*COLLECTIVES, *MESSAGES, *SUB_GROUPS}),
    quick_seeds=(0, 1, 2, 4),
)
PYTHON = Way(
    "python",
    "with_python.py",
    RUST.calls | {"send_receive"},
    quick_seeds=(0,),
    never_started=frozenset(ON_VALUES),
    elements=(*RUST.elements, "bool", *COMPLEXES),
)
NOT_IN_TORCH = {
    *["scan", "exclusive_scan", "gather_v", "scatter_v", "all_reduce_value"],
    *["all_reduce_compressed", "probe", "cancel", "send_value", "receive_value"],
}
HUB = replace(
    RUST,
    name="hub",
    calls=frozenset(COLLECTIVES) - {"all_reduce_compressed"},
    operators=RUST.operators - {"product"},
    started=0.5,
    quick_seeds=(0,),
)
WAYS = [
    RUST,
    replace(RUST, name="rust-async", started=0.9, quick_seeds=(0, 2, 3, 5)),
    HUB,
    replace(HUB, name="hub-clear"),
    PYTHON,
    replace(PYTHON, name="python-start", started=0.9),
    replace(
        PYTHON,
        name="torch",
        script="with_torch.py",
        calls=PYTHON.calls - NOT_IN_TORCH,
        started=0.5,
        cut_evenly=frozenset({"scatter"}),
    ),
    Way(
        "c",
        "with_c.py",
        PYTHON.calls - {*ON_VALUES, "cancel", "send_value", "receive_value"},
        quick_seeds=(0,),
        started=0.5,
        never_started=frozenset(COLLECTIVES),
        cut_evenly=frozenset({"scatter", "reduce_scatter"}),
    ),
]
