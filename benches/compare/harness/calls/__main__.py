"""Measures every kind of call beside MPI, from C and from Python. It prints the tables and
the targets, and exits with 1 if a target is missed. With no filter it also rewrites the
results in docs/performance.md."""

import argparse

from ..options import parse_with, some_of
from ..suite import Suite
from . import plan
from .contenders import CallsInstallation, CallsLauncher
from .report import publish, report

FILTERS = {
    "languages": list(plan.LANGUAGES),
    "layouts": list(plan.LAYOUTS),
    "calls": list(plan.CALLS),
    "sizes": list(plan.SIZES),
}
EXAMPLE = "example: %(prog)s --languages c --layouts shm2 --calls halo --rounds 3"

parser = argparse.ArgumentParser(
    "benches/compare/run calls", description=__doc__, epilog=EXAMPLE
)
add = parser.add_argument_group("filters (lists take commas)").add_argument
for flag, names in FILTERS.items():
    add(f"--{flag}", type=some_of(names), metavar="LIST", help=", ".join(names))
options = parse_with(parser, FILTERS)
options.libraries = [
    name for key in options.languages for name in plan.LANGUAGES[key].contenders
]
cells = plan.cells_of(options.layouts, options.calls, options.sizes)
Suite("calls", CallsInstallation, CallsLauncher, report, publish).main(options, cells)
