"""The command line."""

import argparse
import os
import re
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path

from . import plan
from .install import HOME

DESCRIPTION = """Measures allhands beside its peers, prints the tables and saves the raw
times. With no filter it also rewrites the results in docs/all-reduce.md. Given
`calls`, `sketch`, `federated`, `masked`, `boosting`, `links` or `jobs` as its first word,
it runs that suite instead."""
EXAMPLE = "example: %(prog)s --libraries allhands,openmpi --ranks 2 --rounds 3"

FILTERS = {
    "libraries": list(plan.CONTENDERS),
    "collectives": [*plan.COLLECTIVES, *plan.STEPS],
    "sizes": plan.SIZES,
    "ranks": plan.RANKS,
    "transports": list(plan.TRANSPORTS),
}


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        "benches/compare/run", description=DESCRIPTION, epilog=EXAMPLE
    )

    add = parser.add_argument_group("filters (lists take commas)").add_argument
    for flag, names in [
        ("--libraries", plan.CONTENDERS),
        ("--collectives", plan.COLLECTIVES | plan.STEPS),
        ("--transports", plan.TRANSPORTS),
    ]:
        add(flag, type=some_of(names), metavar="LIST", help=", ".join(names))
    add("--sizes", type=_sizes, metavar="LIST", help="default: 8,4K,64K,1M,16M,128M")
    add("--ranks", type=_ranks, metavar="LIST", help="2, 4 or 8; default: 2,4")
    return parse_with(parser, FILTERS)


def parse_with(
    parser: argparse.ArgumentParser, filters: Mapping[str, object]
) -> argparse.Namespace:
    """Adds the options that all suites share. `filters` has each filter's default."""
    filters = {**filters, "rounds": plan.ROUNDS}
    parser.add_argument(
        "--rounds", type=_rounds, metavar="N", help="default: %(default)s"
    )
    parser.set_defaults(**filters)

    add = parser.add_argument_group("steps").add_mutually_exclusive_group().add_argument
    add("--build-only", action="store_true", help="install and build, then stop")
    add("--no-build", action="store_true", help="measure what was built last")
    add("--load", type=Path, nargs="+", metavar="JSON", help="show saved times instead")

    add = parser.add_argument
    add(
        "--publish",
        action="store_true",
        help="write the docs, even if filtered or loaded",
    )
    add(
        "--work",
        type=Path,
        metavar="DIR",
        default=os.environ.get("COMPARE_WORK", HOME / "work"),
        help="for peers, workers and raw times; default: $COMPARE_WORK or benches/compare/work",
    )
    add(
        "--conda-prefix",
        type=Path,
        metavar="DIR",
        default=os.environ.get("COMPARE_CONDA_PREFIX"),
        help="has openmpi, pytorch-cpu, numpy and mpi4py; default: $COMPARE_CONDA_PREFIX or a new one",
    )

    options = parser.parse_args()
    unfiltered = all(getattr(options, name) is value for name, value in filters.items())
    options.publish |= unfiltered and not options.load
    return options


def some_of(known: Iterable[str]) -> Callable[[str], list[str]]:
    def parse_list(text: str) -> list[str]:
        names = text.split(",")
        for name in names:
            if name not in known:
                raise argparse.ArgumentTypeError(
                    f"{name!r} is not one of {', '.join(known)}"
                )
        return [name for name in known if name in names]

    return parse_list


def _ranks(text: str) -> list[int]:
    # With more, or with other than a power of two, a burst's sums would not be exact.
    return [int(count) for count in some_of(["2", "4", "8"])(text)]


def _sizes(text: str) -> list[int]:
    sizes = set()
    for word in text.split(","):
        match = re.fullmatch(r"([1-9]\d*)([KM]?)", word.upper())
        size = match and int(match[1]) * {"": 1, "K": plan.KIB, "M": plan.MIB}[match[2]]
        if not size or size % plan.FLOAT_BYTES:
            problem = f"{word!r} is not a multiple of 4 bytes, such as 8, 4K or 16M"
            raise argparse.ArgumentTypeError(problem)
        sizes.add(size)
    return sorted(sizes)


def _rounds(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"{text!r} is not a count of 1 or more")
    return int(text)
