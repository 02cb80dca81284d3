import json
import mmap
import re
import socket
import sys
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from pathlib import Path

import allhands
import pytest
import torch
import torch.distributed as dist
from allhands.torch import CompressionState
from allhands.torch._rendezvous import Rendezvous
from support import COMMAND, PATIENCE, raises, run

RANKS = Path(__file__).parent / "torch_ranks"


def torchrun(program, *arguments, ranks=3, status=0, options=()):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", *options]
    command = [*launcher, "--local-addr=127.0.0.1", f"--nproc-per-node={ranks}"]
    return run(
        *command, RANKS / program, *arguments, status=status, GLOO_SOCKET_IFNAME="lo"
    )


def allhands_run(program, *arguments, ranks=2):
    command = [*COMMAND, "run", "-n", ranks, "--", sys.executable, RANKS / program]
    return run(*command, *arguments, GLOO_SOCKET_IFNAME="lo")


def test_the_readmes_example_has_gloos_loss(tmp_path):
    readme = (Path(__file__).parents[2] / "README.md").read_text()
    (example,) = re.findall(r"```python\n(.*?)```", readme, re.DOTALL)
    losses = []
    for backend in '"allhands"', '"gloo"':
        (tmp_path / "ddp.py").write_text(example.replace('"allhands"', backend))
        lines = sorted(
            re.findall(r"\[(\d)\] loss (\S+)", allhands_run(tmp_path / "ddp.py"))
        )
        losses.append([float(loss) for _, loss in lines])
    assert len(losses[0]) == 2 and losses[0] == pytest.approx(losses[1], abs=2e-6)


def test_an_older_torch_is_told_what_is_needed():
    program = (
        "import torch; torch.__version__ = type(torch.__version__)('2.12.1+cpu')\n"
        "import allhands.torch"
    )
    output = run(sys.executable, "-c", program, status=1)
    assert "needs PyTorch 2.13 or later, but this is 2.12.1+cpu" in output


def test_a_default_group_can_be_made_again_at_once():
    assert allhands_run("again.py", ranks=3).count("made 20 groups") == 3


def test_a_sub_groups_first_rank_may_exit_before_the_others(tmp_path):
    assert "outlived" in allhands_run("outliving.py", tmp_path / "lock", ranks=3)


def test_the_compression_hook_loses_nothing_for_good():
    assert allhands_run("compress.py").count("passed") == 2


def test_a_hook_state_of_format_1_opens_whole():
    residuals = {"0": torch.tensor([0.25, -0.5]), "1": torch.tensor([1e-3])}
    stored = {"format": 1, "compression": "int4", "residuals": residuals}
    state = CompressionState("int8")
    state.__setstate__(stored)
    opened = state.state_dict()
    assert opened["compression"] == "int4"
    torch.testing.assert_close(opened["residuals"], residuals, rtol=0, atol=0)


def test_tensors_on_an_accelerator_are_staged_or_left_to_its_backend():
    assert allhands_run("accelerator.py").count("passed") == 2


@pytest.mark.skipif(not torch.cuda.is_available(), reason="it needs a GPU")
def test_a_model_on_a_gpu_trains_as_on_gloo():
    assert allhands_run("gpu_training.py").count("passed") == 2


@pytest.mark.skipif(not torch.cuda.is_available(), reason="it needs a GPU")
def test_nccl_takes_the_gpu_tensors_of_a_mixed_group():
    both = "cpu:allhands,cuda:nccl"
    dist.init_process_group(both, store=dist.HashStore(), rank=0, world_size=1)
    for group in dist.group.WORLD, dist.new_group():
        assert group._get_backend(torch.device("cuda")).name() == "nccl"
        for device in "cpu", "cuda":
            gathered = torch.zeros(2, device=device)
            dist.all_gather([gathered], torch.ones(2, device=device), group)
            assert gathered.tolist() == [1, 1]
    dist.destroy_process_group()


@pytest.mark.skipif(not torch.cuda.is_available(), reason="it needs a GPU")
def test_staging_for_a_gpu_keeps_clear_of_the_users_streams_and_memory():
    assert allhands_run("gpu_streams.py").count("passed") == 2


@pytest.mark.skipif(not torch.cuda.is_available(), reason="it needs a GPU")
def test_nccl_keeps_the_device_that_a_mixed_group_was_given():
    assert allhands_run("gpu_nccl.py", ranks=3).count("passed") == 3


@pytest.mark.skipif(torch.__version__ < (2, 14), reason="it has no _reconfigure")
def test_a_group_is_reconfigured_in_place():
    assert torchrun("reconfigure.py").count("passed") == 3


@pytest.mark.parametrize(
    "tools",
    ["fsdp2 dtensor checkpoint pipelining accelerate trainer", "compiled", "lightning"],
)
def test_tools_give_the_results_that_they_give_on_gloo(tmp_path, tools):
    for backend in "allhands", "gloo":
        allhands_run("tools.py", backend, tmp_path, *tools.split())
    for rank in range(2):
        ours, gloos = (
            torch.load(tmp_path / f"{it}-{rank}.pt") for it in ("allhands", "gloo")
        )
        assert list(ours) == tools.split()
        torch.testing.assert_close(ours, gloos)


def test_every_call_agrees_with_gloo():
    assert torchrun("calls.py").count("3 ranks passed") == 3


def test_training_matches_gloo_to_rounding(tmp_path):
    for backend in "allhands", "gloo":
        torchrun("train.py", backend, tmp_path)
    for rank in range(3):
        ours, gloos = (
            torch.load(tmp_path / f"{it}-{rank}.pt") for it in ("allhands", "gloo")
        )
        assert len(ours) == 10
        torch.testing.assert_close(ours, gloos)


@pytest.mark.parametrize(
    ("fault", "culprit", "status", "told", "expected"),
    [
        ("killed", 2, 1, [0, 1], ["RankLostError", [2], "rank 2 "]),
        ("killed", 0, 1, [1, 2], ["RankLostError", [0], "rank 0 "]),
        ("killed_before_a_sub_group", 2, 1, [0, 1], ["RankLostError", [2], "rank 2 "]),
        (
            "killed_between_a_hooks_calls",
            2,
            1,
            [0, 1],
            ["RankLostError", [2], "rank 2 "],
        ),
        ("crashed", 0, 1, [1, 2], ["AbortedError", [0], "ZeroDivisionError"]),
        ("interrupted", 1, 0, [0, 2], ["AbortedError", [1], "by KeyboardInterrupt"]),
        (
            "skipped_a_step",
            1,
            0,
            [0, 1, 2],
            ["MismatchError", [1], "1 called barrier() at"],
        ),
        (
            "mismatched",
            2,
            0,
            [0, 1, 2],
            ["MismatchError", [2], f"(5 x f32, Sum) at {RANKS}"],
        ),
        (
            "mismatched_in_a_sub_group",
            2,
            0,
            [1, 2],
            ["MismatchError", [1, 2], "rank 2 called all_reduce(5 x f32"],
        ),
        (
            "mismatched_in_a_sub_group_of_gloo",
            2,
            0,
            [1, 2],
            ["MismatchError", [1, 2], "1 is global rank 2"],
        ),
        (
            "other_float8_in_a_sub_group",
            2,
            0,
            [1, 2],
            ["MismatchError", [1, 2], "e5m2 on rank 2"],
        ),
        (
            "other_float8_message_in_a_sub_group",
            2,
            0,
            [1],
            ["MismatchError", [1, 2], "rank 2 sent torch.float8_e5m2"],
        ),
        ("crossed_sub_groups", 2, 0, [1], ["TimeoutError", [1, 2], "in a circle"]),
        ("averaged", 1, 0, [0, 1, 2], ["MismatchError", [1], "disagree"]),
        (
            "crashed_with_calls_queued",
            0,
            1,
            [1, 2],
            ["AbortedError", [0], "ZeroDivisionError"],
        ),
        (
            "without_values",
            1,
            0,
            [0, 1, 2],
            ["InvalidInputError", [1], "this one is on meta"],
        ),
    ],
    ids=lambda it: it if isinstance(it, str) else "",
)
def test_a_fault_raises_our_error_and_names_the_rank(
    tmp_path, fault, culprit, status, told, expected
):
    output = torchrun("fail.py", fault, culprit, tmp_path, status=status)
    for rank in told:
        assert (tmp_path / f"{rank}.json").exists(), output
        kind, ranks, text = json.loads((tmp_path / f"{rank}.json").read_text())
        assert [kind, ranks] == expected[:2] and expected[2] in text, text


@pytest.fixture
def alone():
    dist.init_process_group("allhands", store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


@pytest.mark.skipif(
    not Path("/sys/kernel/mm/transparent_hugepage").exists(),
    reason="the system has no huge pages",
)
def test_a_large_output_gets_huge_pages(alone):
    def is_advised(tensor):
        middle = tensor.data_ptr() + tensor.nbytes // 2
        mappings = re.findall(
            r"(?ms)^(\w+)-(\w+) .*?^VmFlags:(.*?)$",
            Path("/proc/self/smaps").read_text(),
        )
        return any(
            int(start, 16) <= middle < int(end, 16) and "hg" in flags.split()
            for start, end, flags in mappings
        )

    output = torch.frombuffer(mmap.mmap(-1, 32 << 20), dtype=torch.float32)
    assert not is_advised(output)
    dist.all_gather_single(output, torch.ones(8 << 20))
    assert is_advised(output) and output.eq(1).all()


def cut_short(step):
    tensor = torch.ones(4)[1::step]
    tensor.untyped_storage().resize_(12)
    return tensor


ONE = torch.ones(1)
REFUSALS = {
    "is on meta": lambda: dist.all_reduce(ONE.to("meta"), async_op=True),
    "this one is on meta": lambda: dist.isend(ONE.to("meta"), 0),
    "memory is missing": lambda: dist.all_reduce(cut_short(step=1)),
    "cut short": lambda: dist.all_reduce(cut_short(step=2)),
    "float8_e5m2 is not supported": lambda: dist.all_reduce(ONE.to(torch.float8_e5m2)),
    "needs a dense tensor": lambda: dist.broadcast(ONE.to_sparse(), 0),
    "cannot be of torch.int64": lambda: dist.all_reduce(ONE.long(), dist.ReduceOp.AVG),
    "there are 2 tensors for 1 ranks": lambda: dist.all_gather([ONE, ONE], ONE),
    "has 1 elements, not 2": lambda: dist.all_gather([ONE], torch.ones(2)),
    "the output has 2 elements": lambda: dist.reduce_scatter_single(torch.ones(2), ONE),
    "another dtype": lambda: dist.reduce_scatter_single(ONE.double(), ONE),
    "another dtype than": lambda: dist.all_gather_single(
        ONE.to(torch.float8_e5m2), ONE.to(torch.float8_e4m3fn)
    ),
    "split sizes [2]": lambda: dist.all_to_all_single(ONE.clone(), ONE, [1], [2]),
}


@pytest.mark.parametrize("text", REFUSALS)
def test_a_bad_tensor_is_explained(alone, text):
    with raises(allhands.InvalidInputError, [0], text):
        REFUSALS[text]()


def test_a_rank_that_never_comes_is_named():
    short = {"world_size": 3, "timeout": timedelta(seconds=0.2)}
    with raises(allhands.JoinError, [1, 2], "did not form in time"):
        dist.init_process_group("allhands", store=dist.HashStore(), rank=0, **short)
    with raises(allhands.JoinError, [0], "did not form in time"):
        dist.init_process_group("allhands", store=dist.HashStore(), rank=2, **short)


def meet(store):
    with ThreadPoolExecutor() as pool:
        patience = timedelta(seconds=PATIENCE)
        guest = pool.submit(Rendezvous(store, 2, patience).attend, 1)
        return *Rendezvous(store, 2, patience).host(), guest.result()


def test_what_earlier_groups_left_in_the_store_misleads_nobody():
    store = dist.HashStore()
    _, earlier, _ = meet(store)
    with pytest.raises(allhands.JoinError):
        Rendezvous(store, 2, timedelta(0)).attend(1)
    coordinator, host, guest = meet(store)
    assert guest == host and host.token != earlier.token
    assert coordinator.address == guest.address(None, False) == f"127.0.0.1:{host.port}"


def test_the_coordinator_takes_a_port_that_is_allowed(monkeypatch):
    with socket.socket() as reservation:
        reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        reservation.bind(("127.0.0.1", 0))
        port = reservation.getsockname()[1]
        monkeypatch.setenv("ALLHANDS_PORTS", f"{port}-{port}")
        assert meet(dist.HashStore())[2].port == port


def test_a_token_of_the_users_own_stays_out_of_the_store(monkeypatch, tmp_path):
    monkeypatch.setenv("ALLHANDS_TOKEN", "the-users-own")
    store = dist.FileStore(str(tmp_path / "store"))
    meet(store)
    assert b"port" in (written := (tmp_path / "store").read_bytes())
    assert b"the-users-own" not in written


def test_no_property_of_a_group_or_its_backend_calls_itself():
    dist.init_process_group("allhands", store=dist.HashStore(), rank=0, world_size=1)
    for it in dist.group.WORLD, dist.group.WORLD._get_backend(torch.device("cpu")):
        for name in dir(it):
            try:
                getattr(it, name)
            except RuntimeError as error:
                assert not isinstance(error, RecursionError), name
    dist.destroy_process_group()
