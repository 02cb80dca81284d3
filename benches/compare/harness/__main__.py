"""The all-reduce benchmark, which also times broadcast, all-gather and a training step."""

from itertools import product

from .install import Installation
from .launch import Launcher
from .options import parse
from .plan import Layout, cells_of
from .publish import publish
from .suite import Suite
from .tables import report

options = parse()
cells = [
    cell
    for transport, ranks in product(options.transports, options.ranks)
    for cell in cells_of(Layout(transport, ranks), options.collectives, options.sizes)
]
Suite("all-reduce", Installation, Launcher, report, publish).main(options, cells)
