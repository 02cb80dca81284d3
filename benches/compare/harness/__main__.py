"""Builds, measures one layout after another, and reports."""

import os
import platform
import re
import signal
import sys
import time
from argparse import Namespace
from contextlib import nullcontext
from itertools import product
from pathlib import Path

from . import HarnessError
from .hosts import LOOPBACK, NoLinkError, linked_hosts
from .install import Installation
from .launch import Launcher
from .measure import measure
from .options import parse
from .plan import Layout, cells_of
from .publish import publish
from .results import Results
from .tables import MISSED, report

# Variables that change a library's speed, and so belong beside the figures.
TUNING_VARIABLES = re.compile(r"(ALLHANDS|MALLOC|OMPI_MCA|GLOO|NEXAR)_(?!.*TOKEN)")


def main(options: Namespace) -> None:
    if options.load:
        results = Results.load(options.load)
    else:
        work = options.work.resolve()
        installation = Installation(
            work, (options.conda_prefix or work / "conda").resolve()
        )
        if not options.no_build:
            installation.prepare(options.libraries)
        if options.build_only:
            return
        results = measure_layouts(installation, options)
    print(tables := report(results))
    if options.publish:
        publish(results)
    if MISSED in tables:
        sys.exit("\nsome targets were missed")


def measure_layouts(installation: Installation, options: Namespace) -> Results:
    results = Results(describe_conditions(installation.versions(options.libraries)))
    path = installation.work / "results" / time.strftime("%Y%m%d-%H%M%S.json")
    for transport, ranks in product(options.transports, options.ranks):
        layout, start = Layout(transport, ranks), time.monotonic()
        cells = cells_of(layout, options.collectives, options.sizes)
        cells = [cell for cell in cells if any(map(cell.admits, options.libraries))]
        if not cells:
            continue
        print(layout, end=" ", file=sys.stderr, flush=True)
        try:
            with (
                linked_hosts()
                if transport == "link"
                else nullcontext([LOOPBACK]) as hosts
            ):
                launcher = Launcher(installation, layout, hosts)
                results.cells |= measure(
                    launcher, cells, options.libraries, options.rounds
                )
        except NoLinkError as error:
            print(f"skipped: cannot link two namespaces ({error})", file=sys.stderr)
            continue
        # After every layout, so that a late failure does not cost the whole run.
        results.save(path)
        print(f" {time.monotonic() - start:.0f} s", file=sys.stderr)
    if not results.cells:
        raise HarnessError("there is nothing to measure with these filters")
    print(f"Raw times: {path}\n", file=sys.stderr)
    return results


def describe_conditions(versions: list[str]) -> str:
    # A virtual machine may give every generation one name, so the numbers count too.
    pattern = r"cpu family\s*: (\d+)\nmodel\s*: (\d+)\nmodel name\s*: (.*)"
    model = re.search(pattern, Path("/proc/cpuinfo").read_text())
    processor = (
        model.expand(r"\3, family \1, model \2") if model else platform.machine()
    )
    kernel = platform.release().split("-")[0]
    settings = [
        f"`{k}={v}`" for k, v in os.environ.items() if TUNING_VARIABLES.match(k)
    ]
    machine = f"{len(os.sched_getaffinity(0))} cores ({processor}), Linux {kernel}"
    return f"Measured on {machine}, with {', '.join(versions + settings)}."


if __name__ == "__main__":
    # Unwinding is what stops the workers.
    for number in signal.SIGTERM, signal.SIGHUP:
        signal.signal(number, signal.default_int_handler)
    try:
        main(parse())
    except (HarnessError, OSError) as error:
        sys.exit(f"\nerror: {error}")
    except KeyboardInterrupt:
        sys.exit("\ninterrupted")
