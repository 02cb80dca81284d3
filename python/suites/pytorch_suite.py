"""Runs PyTorch's own distributed tests, from the installed wheel, on 3 ranks of allhands.

    python python/suites/pytorch_suite.py [TEST...]

Most of them skip a backend that they do not know. So they are loaded as for Gloo, and then given
allhands wherever they ask for Gloo. Any that does not pass is run on Gloo too, and the exit status
is 1 if it passes there. Some tests need more ranks: set WORLD_SIZE=8 for those.
"""

# PyTorch's test classes have no annotations.
# mypy: disable-error-code="no-untyped-call, override"

import multiprocessing
import os
import sys
import tempfile
import unittest
from collections import Counter
from contextlib import ExitStack
from typing import Any
from unittest.mock import patch

_folder = tempfile.TemporaryDirectory()
os.environ.update(
    INIT_METHOD=f"file://{_folder.name}/store",
    BACKEND="gloo",
    WORLD_SIZE=os.environ.get("WORLD_SIZE", "3"),
    CUDA_VISIBLE_DEVICES="",
    GLOO_SOCKET_IFNAME="lo",
    OMP_NUM_THREADS="1",
)

import allhands.torch  # noqa: F401
import torch
import torch.distributed as dist
from torch.testing._internal.distributed import distributed_test as suite

_TIMED_OUT = (
    "it expects Gloo's words for a timeout",
    r"barrier #0: waiting \S+ s for rank",
)
_LATE = (
    "it expects Gloo's words for a rank that is late",
    r"monitored_barrier was not reached within \S+ s by ranks \[",
)
# The tests that assert Gloo's own wording: why, and what they are run with in its place.
REWORDED = {
    "test_barrier_timeout_full_group": _TIMED_OUT,
    "test_barrier_timeout_global": _TIMED_OUT,
    "test_barrier_timeout_group": _TIMED_OUT,
    "test_monitored_barrier_failure_order": _LATE,
    "test_monitored_barrier_gloo": _LATE,
    "test_monitored_barrier_gloo_rank_0_timeout": _LATE,
    "test_monitored_barrier_gloo_subgroup": _LATE,
    "test_monitored_barrier_wait_all_ranks": _LATE,
}


class _AlsoGloo(str):
    """Our name, for tests that do their work only `if BACKEND == "gloo"`."""

    def __eq__(self, other: object) -> bool:
        return other in (str(self), "gloo")

    __hash__ = str.__hash__


class OnGloo(suite.TestDistBackend, suite.DistributedTest._DistTestBase):
    def setUp(self) -> None:
        super().setUp()
        # Spawning, as PyTorch does, would import it anew for every rank of every test.
        self._start_processes(multiprocessing.get_context("fork").Process)


class OnAllhands(OnGloo):
    @classmethod
    def _run(cls, *arguments: Any, **keywords: Any) -> None:
        new_group = dist.new_group

        def new_group_of_ours(*given: Any, backend: Any = None, **others: Any) -> Any:
            assert backend in (None, "gloo", "allhands")
            return new_group(*given, **others)

        suite.PROFILING_SUPPORTED_BACKENDS.append("allhands")
        suite.SEND_RECV_PROFILING_SUPPORTED_BACKENDS.append("allhands")
        with (
            patch.object(suite, "BACKEND", _AlsoGloo("allhands")),
            patch.object(dist, "new_group", new_group_of_ours),
            # No test may pass by using Gloo after all.
            patch.object(dist.ProcessGroupGloo, "__init__", None),
        ):
            super()._run(*arguments, **keywords)

    def assertRaisesRegex(
        self, kind: Any, pattern: Any, *rest: Any, **more: Any
    ) -> Any:
        _, ours = REWORDED.get(self._testMethodName, ("", pattern))
        return super().assertRaisesRegex(kind, ours, *rest, **more)


def run(kind: type[OnGloo], name: str) -> tuple[str, str]:
    """Whether the test passed, failed or was skipped, and what it printed."""
    result = unittest.TestResult()
    with tempfile.TemporaryFile("w+") as output, ExitStack() as cleanup:
        for stream in sys.stdout, sys.stderr:
            stream.flush()
            saved = os.dup(stream.fileno())
            cleanup.callback(os.close, saved)
            cleanup.callback(os.dup2, saved, stream.fileno())
            cleanup.callback(stream.flush)
            os.dup2(output.fileno(), stream.fileno())
        unittest.TestSuite([kind(name)]).run(result)
        output.seek(0)
        notes = [text for _, text in result.errors + result.failures + result.skipped]
        printed = "\n".join([output.read(), *notes])
    if not result.wasSuccessful():
        return "failed", printed
    return "skipped" if result.skipped else "passed", printed


def main() -> int:
    tally: Counter[str] = Counter()
    for name in sys.argv[1:] or unittest.defaultTestLoader.getTestCaseNames(OnGloo):
        outcome, printed = run(OnAllhands, name)
        if outcome == "passed" and name in REWORDED:
            print(f"{name} passed with our wording, as {REWORDED[name][0]}")
        elif outcome != "passed" and (gloos := run(OnGloo, name)[0]) == "passed":
            print(f"{name} {outcome}, but passes on Gloo:\n{printed}")
            outcome = "failed"
        elif outcome == "failed":
            print(f"{name} failed, and on Gloo it {gloos} too")
            outcome = "skipped"
        tally[outcome] += 1
    counts = ", ".join(f"{tally[it]} {it}" for it in ("passed", "failed", "skipped"))
    print(f"PyTorch {torch.__version__}\n{counts}")
    return bool(tally["failed"] or not tally["passed"])


if __name__ == "__main__":
    sys.exit(main())
