import contextlib
import gc
import os
import re
import signal
import socket
import sys
import weakref
from contextlib import ExitStack, contextmanager
from pathlib import Path

import allhands
import allhands.torch
import pytest
import torch
import torch.distributed as dist
from support import COMMAND, PATIENCE, finish, raises, run, started, with_a_kill

PROGRAM = [sys.executable, Path(__file__).parent / "torch_ranks/recover.py"]
EXAMPLE = Path(__file__).parents[1] / "examples/ddp_recovery.py"


@pytest.fixture(autouse=True)
def settings(no_settings_from_outside, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    # No test may pass by waiting this out.
    monkeypatch.setenv("ALLHANDS_RECOVERY_TIMEOUT", "1h")


def assert_identical(output, size):
    ends = re.findall(r"finished (\d+) ranks with (\S+)", output)
    assert len(ends) == size and set(ends) == {(str(size), ends[0][1])}, output


@contextmanager
def by_hand(size, port, *arguments, **variables):
    """A function that starts the process of one rank."""
    place = {"WORLD_SIZE": size, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}
    with ExitStack() as stack:
        yield lambda rank: stack.enter_context(
            started(*PROGRAM, *arguments, RANK=rank, **place, **variables)
        )


@contextmanager
def with_a_launchers_store(size, *arguments, **variables):
    listener = socket.create_server(("127.0.0.1", 0))
    store = dist.TCPStore(
        *listener.getsockname(),
        is_master=True,
        wait_for_workers=False,
        master_listen_fd=listener.detach(),
    )
    variables["TORCHELASTIC_USE_AGENT_STORE"] = True
    with by_hand(size, store.port, *arguments, **variables) as start:
        yield start


def test_the_example_ends_as_one_process_does_in_spite_of_a_kill(tmp_path):
    example = with_a_kill(tmp_path, EXAMPLE, "allhands.torch._recovery.has_newcomers()")
    launcher = [*COMMAND, "run", "-n", 3, "--min-ranks", 2, "--restarts", 1, "--"]
    output = run(*launcher, sys.executable, example, 100)
    alone = run(*COMMAND, "run", "-n", 1, "--", sys.executable, EXAMPLE, 100)
    *sums, expected = map(float, re.findall(r"add up to (\S+)", output + alone))
    assert len(sums) == 3 and len(set(sums)) == 1, output
    assert sums[0] == pytest.approx(expected, abs=1e-5)
    assert "is rank 1 of 2 at step 20" in output, output


@pytest.mark.parametrize(
    ("options", "faults"),
    [("--min-ranks 2 --restarts 1", "kill:0"), ("--restarts 2", "kill:2 crash:0")],
)
def test_under_our_launcher_a_restarted_rank_joins_again(options, faults):
    launcher = [*COMMAND, "run", "-n", 3, *options.split(), "--"]
    assert_identical(run(*launcher, *PROGRAM, 3, *faults.split()), 3)


def test_no_cache_of_pytorchs_keeps_a_survivors_old_rank(tmp_path):
    program = [sys.executable, PROGRAM[1].with_name("renumbered.py"), tmp_path]
    checks = "fsdp2 shardings_on_another_thread cached_save_plans compiled_constants compilers_group"
    if torch.cuda.is_available():
        checks += " random_numbers"
    output = run(
        *COMMAND, "run", "-n", 2, "--restarts", 1, "--", *program, *checks.split()
    )
    assert output.count("passed") == 2


def test_a_separate_coordinator_outlives_rank_0_and_its_store(port):
    with (
        allhands.Coordinator(3) as coordinator,
        by_hand(
            3, port, 2, "kill:0", ALLHANDS_TORCH_COORDINATOR=coordinator.address
        ) as start,
    ):
        ranks = [*map(start, range(3))]
        output = "".join(map(finish, ranks[1:]))
    assert output.count("caught RankLostError [0]") == 2
    assert_identical(output, 2)


@pytest.mark.parametrize(
    ("faults", "survivors"), [("crash:0 kill:1 kill:3", [2]), ("freeze:0", [1, 2, 3])]
)
def test_a_launchers_store_outlives_the_coordinator(faults, survivors):
    quick = {"ALLHANDS_LIVENESS_TIMEOUT": 3} if "freeze" in faults else {}
    with with_a_launchers_store(4, len(survivors), *faults.split(), **quick) as start:
        ranks = [*map(start, range(4))]
        assert_identical("".join(finish(ranks[it]) for it in survivors), len(survivors))


@pytest.mark.parametrize(("victim", "min_ranks"), [(0, 1), (1, 3)])
def test_a_restarted_rank_finds_the_group_in_the_store(victim, min_ranks):
    with with_a_launchers_store(
        3, 3, f"kill:{victim}", ALLHANDS_MIN_RANKS=min_ranks
    ) as start:
        ranks = [*map(start, range(3))]
        assert ranks[victim].wait(PATIENCE) == -signal.SIGKILL
        ranks[victim] = start(victim)
        assert_identical("".join(map(finish, ranks)), 3)


def test_the_survivors_replace_the_store_and_coordinator_of_rank_0_twice(port):
    with by_hand(4, port, 2, "kill:0", "kill:1") as start:
        ranks = [*map(start, range(4))]
        output = "".join(map(finish, ranks[2:]))
    assert output.count("caught RankLostError [0]") == 4
    assert_identical(output, 2)


def test_half_of_the_group_without_its_lowest_rank_is_a_minority(port):
    with by_hand(2, port, 1, "kill:0") as start:
        ranks = [*map(start, range(2))]
        assert "a minority must not go on" in finish(ranks[1], status=1)


def test_only_our_own_default_group_can_recover():
    for call in allhands.torch.recover, allhands.torch.admit:
        with raises(allhands.UnsupportedError, [], "the default group must come from"):
            call()


def test_a_group_that_has_passed_over_the_separate_coordinator_says_so(monkeypatch):
    monkeypatch.setenv("ALLHANDS_TORCH_COORDINATOR", "127.0.0.1:7000")
    dist.init_process_group("allhands", store=dist.HashStore(), rank=0, world_size=1)
    with raises(allhands.UnsupportedError, [], "give it no init_method or store"):
        allhands.torch.recover()
    dist.destroy_process_group()


def test_a_wrapper_whose_backward_pass_failed_can_be_freed():
    def fail_a_step():
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2))
        wrappers.add(model)
        loss = model(torch.ones(2)).sum()
        dist.group.WORLD.member.abort("a planned failure")
        loss.backward()

    wrappers = weakref.WeakSet()
    dist.init_process_group("allhands", store=dist.HashStore(), rank=0, world_size=1)
    with contextlib.suppress(allhands.AbortedError):
        fail_a_step()
        pytest.fail("the step succeeded")
    allhands.torch.recover()
    gc.collect()
    assert not wrappers
    dist.destroy_process_group()


def test_local_sgd_between_hosts_survives_a_kill():
    root = Path(__file__).parents[2]
    example = [
        sys.executable,
        root / "python/examples/local_sgd.py",
        root / "examples/data/digits.csv",
        60,
    ]
    on_own_host = ["sh", "-c", 'ALLHANDS_HOST=site-$RANK exec "$@"', "sh"]
    with started(
        *COMMAND, "run", "-n", 3, "--min-ranks", 2, "--", *on_own_host, *example
    ) as job:
        lines = (re.search(r"process (\d+) is site 0 of 3", it) for it in job.stdout)
        os.kill(int(next(filter(None, lines))[1]), signal.SIGKILL)
        output = job.stdout.read()
    assert len(re.findall(r"is site . of 2", output)) == 2, output
    ends = re.findall(r"accuracy (\S+), (.*)", output)
    assert len(ends) == 2 and ends[0] == ends[1] and float(ends[0][0]) > 0.95, output
