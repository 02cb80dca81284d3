"""Builds, measures one layout after another, and reports."""

import os
import platform
import re
import signal
import sys
import time
from argparse import Namespace
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path

from . import HarnessError
from .hosts import LOOPBACK, NoLinkError, linked_hosts
from .install import Installation
from .launch import Launcher
from .measure import measure
from .plan import Cell
from .results import Results
from .tables import MISSED

# Variables that change a library's speed, and so belong beside the figures.
TUNING_VARIABLES = re.compile(r"(ALLHANDS|MALLOC|OMPI_MCA|GLOO|NEXAR)_(?!.*TOKEN)")


@dataclass(frozen=True)
class Suite:
    """What differs between the all-reduce benchmark and the benchmark of all calls."""

    name: str
    installation: type[Installation]
    launcher: type[Launcher]
    report: Callable[[Results], str]
    publish: Callable[[Results], None]

    def main(self, options: Namespace, cells: Sequence[Cell]) -> None:
        """The cells of one layout must be next to each other."""
        # Unwinding is what stops the workers.
        for number in signal.SIGTERM, signal.SIGHUP:
            signal.signal(number, signal.default_int_handler)
        try:
            self._run(options, cells)
        except (HarnessError, OSError) as error:
            sys.exit(f"\nerror: {error}")
        except KeyboardInterrupt:
            sys.exit("\ninterrupted")

    def _run(self, options: Namespace, cells: Sequence[Cell]) -> None:
        if options.load:
            results = Results.load(options.load)
        else:
            work = options.work.resolve()
            conda = (options.conda_prefix or work / "conda").resolve()
            installation = self.installation(work, conda)
            if not options.no_build:
                (work / "bin").mkdir(parents=True, exist_ok=True)
                installation.prepare(options.libraries)
            if options.build_only:
                return
            results = self._measure(installation, options, cells)
        print(tables := self.report(results))
        if options.publish:
            self.publish(results)
        if MISSED in tables:
            sys.exit("\nsome targets were missed")

    def _measure(
        self, installation: Installation, options: Namespace, cells: Sequence[Cell]
    ) -> Results:
        libraries = options.libraries
        results = Results(_describe_conditions(installation.versions(libraries)))
        file = time.strftime(f"{self.name}-%Y%m%d-%H%M%S.json")
        path = installation.work / "results" / file
        cells = [cell for cell in cells if any(map(cell.admits, libraries))]
        for layout, its_cells in groupby(cells, lambda cell: cell.layout):
            print(layout, end=" ", file=sys.stderr, flush=True)
            start, is_linked = time.monotonic(), layout.transport == "link"
            try:
                with linked_hosts() if is_linked else nullcontext([LOOPBACK]) as hosts:
                    launcher = self.launcher(installation, layout, hosts)
                    results.cells |= measure(
                        launcher, list(its_cells), libraries, options.rounds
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


def _describe_conditions(versions: list[str]) -> str:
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
