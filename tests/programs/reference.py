"""What each collective must give, in plain NumPy, and inputs for which that is exact."""

import functools
import itertools

import numpy as np
from step import Array

INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
FLOATS = ["float16", "bfloat16", "float32", "float64"]
COMPLEXES = ["complex64", "complex128"]

OPERATORS: dict[str, np.ufunc] = {
    "sum": np.add,
    "product": np.multiply,
    "min": np.minimum,
    "max": np.maximum,
    "bit_and": np.bitwise_and,
    "bit_or": np.bitwise_or,
    "bit_xor": np.bitwise_xor,
    "average": np.add,
}
REDUCTIONS = ["all_reduce", "reduce", "reduce_scatter", "scan", "exclusive_scan"]
MOVES = [
    *["broadcast", "all_gather", "all_gather_v", "gather", "gather_v"],
    *["scatter", "scatter_v", "all_to_all", "all_to_all_v"],
]
# A value is a string of bytes, and two values are merged by joining them.
ON_VALUES = [
    *["broadcast_value", "all_gather_value", "gather_value"],
    *["scatter_value", "all_reduce_value"],
]
COLLECTIVES = [*REDUCTIONS, *MOVES, *ON_VALUES, "all_reduce_compressed", "barrier"]


def operators(call: str, element: str) -> list[str]:
    average = [] if call.endswith("scan") else ["average"]
    if element in COMPLEXES:
        return ["sum", *average]
    if element in FLOATS:
        return ["sum", "product", "min", "max", *average]
    return [name for name in OPERATORS if name != "average"]


def draw(rng: np.random.Generator, element: str, length: int, op: str | None) -> Array:
    """Any bits, except where a reduction of up to 12 ranks would then depend on its order."""
    if element == "bool":
        return rng.random(length) < 0.5
    if op is None or element in INTEGERS:
        return np.frombuffer(rng.bytes(length * np.dtype(element).itemsize), element)
    if element in COMPLEXES:
        return rng.integers(-16, 17, 2 * length).astype(real(element)).view(element)
    numbers = [1, -1, 2, -2, 0.5] if op == "product" else [*range(-16, 17)]
    choices = np.array([*numbers * 6, np.nan]).astype(element)
    return choices[rng.integers(len(choices), size=length, dtype=np.uint8)]


def real(element: object) -> str:
    return "float32" if element == "complex64" else "float64"


def identity(op: str, like: Array) -> Array:
    least: float
    most: float
    if like.dtype.name in INTEGERS:
        least, most = np.iinfo(like.dtype).min, np.iinfo(like.dtype).max
    else:
        least, most = (False, True) if like.dtype == bool else (-np.inf, np.inf)
    if op == "bit_and":
        return ~np.zeros_like(like)
    return np.full_like(like, {"product": 1, "min": most, "max": least}.get(op, 0))


def reduced(op: str, inputs: list[Array]) -> Array:
    with np.errstate(invalid="ignore"):
        total: Array = functools.reduce(OPERATORS[op], inputs)
        if op != "average":
            return total
        # NumPy would multiply a complex number by the rounded reciprocal.
        numbers = total.view(real(total.dtype)) if total.dtype.kind == "c" else total
        quotients = numbers.astype(np.float64) / len(inputs)
        return quotients.astype(numbers.dtype).view(total.dtype)


def cut(array: Array, counts: list[int]) -> list[Array]:
    return np.split(array, [*itertools.accumulate(counts[:-1])])


def results(
    call: str, inputs: list[Array], counts: list[list[int]], op: str, root: int
) -> list[list[Array]]:
    """The parts of each rank's result. Rank r has `counts[r][s]` elements for rank s."""
    ranks = range(len(inputs))

    def at_root(parts: list[Array]) -> list[list[Array]]:
        return [parts if rank == root else [] for rank in ranks]

    match call:
        case "all_reduce" | "all_reduce_compressed":
            return [[reduced(op, inputs)]] * len(ranks)
        case "reduce":
            return [[reduced(op, inputs) if r == root else inputs[r]] for r in ranks]
        case "reduce_scatter":
            return [[part] for part in cut(reduced(op, inputs), counts[0])]
        case "scan":
            return [[reduced(op, inputs[: rank + 1])] for rank in ranks]
        case "exclusive_scan":
            first = identity(op, inputs[0])
            return [[reduced(op, inputs[:rank]) if rank else first] for rank in ranks]
        case "broadcast" | "broadcast_value":
            return [[inputs[root]]] * len(ranks)
        case "all_gather" | "all_reduce_value":
            return [[np.concatenate(inputs)]] * len(ranks)
        case "all_gather_v" | "all_gather_value":
            return [inputs] * len(ranks)
        case "gather":
            return at_root([np.concatenate(inputs)])
        case "gather_v" | "gather_value":
            return at_root(inputs)
        case "scatter" | "scatter_v" | "scatter_value":
            return [[part] for part in cut(inputs[root], counts[root])]
        case "all_to_all" | "all_to_all_v":
            received = [list(it) for it in zip(*map(cut, inputs, counts), strict=True)]
            is_joined = call == "all_to_all"
            return [[np.concatenate(it)] if is_joined else it for it in received]
        case "barrier":
            return [[] for _ in ranks]
    raise ValueError(f"there is no collective {call}")
