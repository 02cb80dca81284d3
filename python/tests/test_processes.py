"""Functions named `program` are the text of other processes."""

import contextlib
import json
import os
import signal
import socket
import sys
import sysconfig
import time
from pathlib import Path

import allhands
import numpy as np
import pytest
from support import COMMAND, beside, finish, raises, run, script, started


def test_the_command_runs_a_group_and_passes_on_its_status(tmp_path):
    def program():
        with allhands.join() as comm:
            print(comm.all_reduce(np.full(2, comm.rank)), comm.is_distributed)
        sys.exit(int(sys.argv[1]))

    command = [
        *COMMAND,
        "run",
        "-n",
        3,
        "--",
        sys.executable,
        script(tmp_path, program),
    ]
    assert sorted(run(*command, 0).splitlines()) == [
        f"[{r}] [3 3] True" for r in range(3)
    ]
    run(*command, 7, status=7)
    assert "Usage: allhands" in run(*COMMAND, "nonsense", status=2)
    assert run(*COMMAND, "--version").split() == ["allhands", allhands.__version__]


def test_the_command_can_start_itself():
    report = run(*COMMAND, "bench", "-n", 2, "--sizes", 8, "--json")
    assert json.loads(report)["world_size"] == 2


def test_a_killed_rank_is_named_and_the_survivor_goes_on(tmp_path):
    def program():
        comm = allhands.join()
        comm.barrier()
        input()

    with beside(script(tmp_path, program)) as (comm, other):
        comm.barrier()
        other.kill()
        with raises(allhands.RankLostError, [1], f"process {other.pid}"):
            comm.all_reduce(np.ones(1))
        rest = comm.recover()
        assert rest.origins() == [allhands.Origin(rank=0, finished=1)]
        assert rest.all_reduce(np.ones(1)) == 1
    with raises(allhands.RankLeftError, [0], "closed"):
        rest.barrier()


def test_the_survivors_take_over_from_rank_0_and_from_the_next(tmp_path, port):
    def program():
        comm = allhands.join()
        while comm.world_size > 2:
            try:
                comm.barrier()
                comm.barrier()
                if comm.rank == 0:
                    os.kill(os.getpid(), signal.SIGKILL)
                comm.barrier()
            except allhands.RankLostError:
                comm = comm.recover()
        print(comm.all_reduce(np.array([int(os.environ["PMI_RANK"])])))
        comm.close()

    command = sys.executable, script(tmp_path, program)
    settings = {"PMI_SIZE": 4, "ALLHANDS_COORDINATOR": f"127.0.0.1:{port}"}
    with contextlib.ExitStack() as stack:
        ranks = [
            stack.enter_context(started(*command, PMI_RANK=rank, **settings))
            for rank in range(4)
        ]
        assert all("[5]" in finish(rank) for rank in ranks[2:])


def test_groups_that_were_replaced_hold_no_descriptors():
    with allhands.join() as comm:
        comm = comm.recover().recover()
        before = len(os.listdir("/proc/self/fd"))
        for _ in range(20):
            comm = comm.recover()
        assert len(os.listdir("/proc/self/fd")) < before + 20


def test_a_newcomer_is_admitted(tmp_path):
    def program():
        with allhands.join() as comm:
            comm.all_reduce(np.ones(1))

    with allhands.Coordinator(1) as it, allhands.join(coordinator=it.address) as comm:
        command = sys.executable, script(tmp_path, program)
        with started(*command, ALLHANDS_COORDINATOR=it.address) as other:
            while not comm.newcomers():
                assert other.poll() is None
                time.sleep(0.01)
            with comm.admit() as larger:
                assert larger.all_reduce(np.ones(1)) == 2
            finish(other)


@pytest.mark.parametrize(
    ("ending", "kind", "text"),
    [
        (
            "with comm: 1 / 0",
            allhands.AbortedError,
            "ZeroDivisionError: division by zero",
        ),
        ("1 / 0", allhands.AbortedError, "ZeroDivisionError: division by zero"),
        ("with comm: sys.exit(3)", allhands.AbortedError, "SystemExit: 3"),
        ("with comm: sys.exit()", allhands.RankLeftError, "left"),
        ("comm.cycle = comm", allhands.RankLeftError, "left"),
        ("kept = comm.start_receive(np.ones(1), 0)", allhands.RankLeftError, "left"),
    ],
)
def test_however_a_program_ends_the_others_are_told_how(tmp_path, ending, kind, text):
    path = tmp_path / "program.py"
    path.write_text(
        f"import sys, allhands, numpy as np\ncomm = allhands.join()\n{ending}"
    )
    with beside(path) as (comm, _), raises(kind, [1], text):
        comm.barrier()


def test_a_child_of_multiprocessing_says_goodbye_too(tmp_path):
    def program():
        import multiprocessing

        kept = []
        fork = multiprocessing.get_context("fork")
        fork.Process(target=lambda: kept.append(allhands.join())).start()

    with (
        beside(script(tmp_path, program)) as (comm, _),
        raises(allhands.RankLeftError, [1]),
    ):
        comm.barrier()


WAITS = [
    "comm.all_reduce(np.ones(1))",
    "comm.receive(np.ones(1), 0)",
    "comm.start_receive(np.ones(1), 0).wait()",
    "comm.duplicate()",
    "sketch.cuts(comm)",
    "comm.recover()",
]


def interrupted_in(folder, wait):
    """The program handles the interrupt and stays, so only the wait can have aborted."""
    path = folder / "program.py"
    path.write_text(f"""
import os, signal, sys, threading, time
import allhands, numpy as np

def may_wait(file):
    # The `wait` of a transfer is native, so the program's own frame is then the innermost.
    return "allhands/_" in file or file == __file__

def interrupt():
    # This runs only if the waiting thread has released the GIL.
    # Without a GIL, that thread may still be on its way to the wait.
    places = []
    while len(places) < 5 or len(set(places[-5:])) > 1 or not may_wait(places[-1][0]):
        time.sleep(0.01)
        frame = sys._current_frames()[main]
        places.append((frame.f_code.co_filename, frame.f_lasti))
    os.kill(os.getpid(), signal.SIGINT)

sketch = allhands.Sketch(1)
sketch.cuts()  # A first call imports modules, which an interrupt would disturb.
main = threading.get_ident()
sys.setswitchinterval(1000)
{"" if "join" in wait else "comm = allhands.join()"}
threading.Thread(target=interrupt).start()
try:
    {wait}
except KeyboardInterrupt:
    print("interrupted")
    input()
""")
    return path


@pytest.mark.parametrize("wait", WAITS)
def test_ctrl_c_ends_a_wait_and_aborts_the_group(tmp_path, wait):
    with beside(interrupted_in(tmp_path, wait)) as (comm, other):
        assert other.stdout.readline() == "interrupted\n"
        text = (
            "it called recover"
            if "recover" in wait
            else "interrupted by KeyboardInterrupt"
        )
        with raises(allhands.AbortedError, [1], text):
            comm.receive(np.ones(1), 1)


def test_ctrl_c_ends_closing(tmp_path):
    with beside(interrupted_in(tmp_path, "comm.close()")) as (_, other):
        assert other.stdout.readline() == "interrupted\n"
        other.stdin.write("\n")
        finish(other)


def test_ctrl_c_ends_joining(tmp_path):
    program = interrupted_in(tmp_path, "allhands.join()")
    with socket.create_server(("127.0.0.1", 0)) as silent:
        address = f"127.0.0.1:{silent.getsockname()[1]}"
        with started(sys.executable, program, ALLHANDS_COORDINATOR=address) as process:
            assert process.stdout.readline() == "interrupted\n"


def test_a_handler_that_does_not_raise_leaves_the_call_running(tmp_path):
    def program():
        with allhands.join() as comm:
            signal.signal(signal.SIGUSR1, lambda *_: print("handled"))
            comm.barrier()
            print(comm.all_reduce(np.ones(1)))

    with beside(script(tmp_path, program)) as (comm, other):
        comm.barrier()
        other.send_signal(signal.SIGUSR1)
        assert other.stdout.readline() == "handled\n"
        comm.all_reduce(np.ones(1))
        assert other.stdout.readline() == "[2.]\n"


def test_a_forked_child_is_refused_and_does_no_harm(tmp_path):
    def program():
        rows = np.ones((20_000, 4), np.float32)
        with allhands.join() as comm:
            allhands.Sketch(4).push(rows)
            comm.barrier()
            if os.fork() == 0:
                try:
                    comm.barrier()
                except allhands.UnsupportedError as error:
                    print(error)
                with allhands.join(coordinator=sys.argv[1], rank=0) as own:
                    sketch = allhands.Sketch(4)
                    sketch.push(rows)
                    print(len(sketch.cuts(own)), "columns")
                sys.exit()
            assert os.wait()[1] == 0
            print(comm.all_reduce(np.ones(1)))

    path = script(tmp_path, program)
    with allhands.Coordinator(1) as childs:
        path.write_text(path.read_text().replace("sys.argv[1]", repr(childs.address)))
        with beside(path) as (comm, other):
            comm.barrier()
            assert comm.all_reduce(np.ones(1)) == 2
            comm.close()
            output = finish(other)
    assert (
        f"belongs to process {other.pid}, and cannot be used in a forked child"
        in output
    )
    assert output.endswith("4 columns\n[2.]\n")


def test_a_rank_that_holds_the_gil_is_busy_and_not_dead(tmp_path):
    def program():
        import ctypes

        with allhands.join(liveness_timeout=1) as comm:
            # Calls through PyDLL keep the GIL.
            ctypes.PyDLL(None).sleep(3)
            comm.all_reduce(np.ones(1))

    with beside(script(tmp_path, program)) as (comm, _):
        assert comm.all_reduce(np.ones(1)) == 2


def test_the_dask_example():
    example = Path(__file__).parents[1] / "examples/dask_group.py"
    assert "4 workers agree" in run(sys.executable, example)


def test_a_daemon_thread_in_a_merge_function_does_not_abort_the_exit(tmp_path):
    def program():
        import threading

        is_merging = threading.Event()

        def merge(lower, upper):
            is_merging.set()
            while True:
                time.sleep(0.001)

        class Slow:
            """Keeps the process alive once the interpreter has begun to end."""

            def __del__(self, sleep=time.sleep):
                sleep(0.2)

        sys.modules["slow"] = Slow()
        for comm in allhands.in_memory(2):
            work = comm.all_reduce_value
            threading.Thread(target=work, args=[1, merge], daemon=True).start()
        is_merging.wait()

    assert "FATAL" not in run(sys.executable, script(tmp_path, program))


def test_close_needs_no_thread_to_raise_the_real_error(tmp_path):
    def program():
        import resource
        import threading

        first, second = allhands.in_memory(2)
        second.abort("the real error")
        with open("/proc/self/statm") as usage:
            used = int(usage.read().split()[0]) * resource.getpagesize()
        # No room for another stack, but enough for the threads that are running.
        resource.setrlimit(resource.RLIMIT_AS, (used + (1 << 29),) * 2)
        threading.stack_size(1 << 30)
        try:
            threading.Thread().start()
        except RuntimeError:
            first.close()

    path = script(tmp_path, program)
    output = run(sys.executable, path, status=1, RUST_MIN_STACK=str(1 << 30))
    assert "AbortedError" in output and "the real error" in output


def test_importing_the_package_leaves_a_free_threaded_python_without_the_gil():
    if not sysconfig.get_config_var("Py_GIL_DISABLED"):
        pytest.skip("this Python always has the GIL")
    check = "import allhands, sys; print(sys._is_gil_enabled())"
    assert run(sys.executable, "-c", check) == "False\n"
