"""Runs a function as every rank of a group: on threads, or in processes."""

import inspect
import os
import signal
import subprocess
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

import allhands
import pytest

# Only a test that has failed waits this long.
PATIENCE = 120
COMMAND = [sys.executable, "-m", "allhands"]


def on_threads(size, work):
    """Each rank's result. An exception on any rank fails the test."""

    def rank(comm):
        with comm:
            return work(comm)

    with ThreadPoolExecutor(size) as pool:
        ranks = [pool.submit(rank, comm) for comm in allhands.in_memory(size)]
    # The others' errors only say that the first rank to fail has aborted.
    for outcome in ranks:
        if not isinstance(outcome.exception(), allhands.AbortedError):
            outcome.result()
    return [outcome.result() for outcome in ranks]


@contextmanager
def raises(kind, ranks, text=""):
    with pytest.raises(kind) as caught:
        yield caught
    assert caught.value.ranks == ranks
    assert text in str(caught.value)


def script(folder, function):
    """A program that is the body of `function`."""
    body = textwrap.dedent(
        textwrap.dedent(inspect.getsource(function)).split("\n", 1)[1]
    )
    path = folder / f"{function.__name__}.py"
    path.write_text(
        f"import os, signal, sys, time\nimport allhands, numpy as np\n{body}"
    )
    return path


def edited(code, old, new):
    assert code.count(old) == 1
    return code.replace(old, new)


def with_a_kill(folder, example, newcomers):
    """A copy of a training example, whose rank 0 is killed at step 20.

    The training is so short that it must wait for the replacement, until `newcomers` is true.
    """
    faults = f"""
import time
def faults(training):
    if (training.step, training.rank, training.world_size) == (20, 0, 3):
        os.kill(os.getpid(), 9)
    while (training.step, training.world_size) == (40, 2) and not {newcomers}:
        time.sleep(0.05)
"""
    code = edited(example.read_text(), "\ndef announce", faults + "\ndef announce")
    program = folder / "killed.py"
    program.write_text(edited(code, "on_group=", "after_step=faults, on_group="))
    return program


@contextmanager
def started(*command, **variables):
    """A process, which ends with the block, and so does all that it has started."""
    settings = {name: str(value) for name, value in variables.items()}
    with subprocess.Popen(
        list(map(str, command)),
        env=os.environ | {"PYTHONUNBUFFERED": "1"} | settings,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
        # A shell's background job would pass on that it ignores Ctrl-C.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # noqa: PLW1509
    ) as process:
        try:
            yield process
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def finish(process, status=0):
    output = process.communicate(timeout=PATIENCE)[0]
    assert process.returncode == status, output
    return output


def run(*command, status=0, **variables):
    with started(*command, **variables) as process:
        return finish(process, status)


@contextmanager
def beside(program, **settings):
    """This process as rank 0 of two, and a program as rank 1."""
    with (
        allhands.Coordinator(2) as coordinator,
        started(
            sys.executable,
            program,
            ALLHANDS_COORDINATOR=coordinator.address,
            ALLHANDS_RANK=1,
        ) as other,
        allhands.join(
            coordinator=coordinator.address, rank=0, call_timeout=PATIENCE, **settings
        ) as comm,
    ):
        yield comm, other
