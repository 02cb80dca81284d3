"""The times of calls in `stats()`, and a group's `Status`."""

import copy
import json
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict

import allhands
import pytest
from support import COMMAND, PATIENCE, script


def test_a_call_has_its_text_and_its_times():
    early, late = allhands.in_memory(2)
    with ThreadPoolExecutor() as pool:
        barrier = pool.submit(early.barrier)
        deadline = time.monotonic() + PATIENCE
        while early.stats().seconds_waited < 0.05:
            assert time.monotonic() < deadline
            time.sleep(0.01)
        (running,) = early.stats().recent_calls
        late.barrier()
        barrier.result()
    (call,) = copy.deepcopy(early.stats().recent_calls)
    assert call.startswith("#0 barrier() at ") and call == running
    assert (call.number, call.name) == (0, "barrier")
    assert call.is_finished and not running.is_finished
    assert call.started == running.started
    assert 0.05 <= running.seconds_waited <= call.seconds_waited <= call.seconds


def test_a_status_has_the_facts_of_the_commands_json():
    with (
        allhands.Coordinator(1) as coordinator,
        allhands.join(coordinator=coordinator.address),
    ):
        status = allhands.Status.fetch(coordinator=coordinator.address)
        line = [*COMMAND, "status", "--json", coordinator.address]
        printed = json.loads(subprocess.check_output(line))
    assert (status.straggler, status.ranks[0].state) == (None, "computing")
    assert printed.keys() - asdict(status).keys() == {"format", "coordinator"}
    assert printed["ranks"][0].keys() == asdict(status.ranks[0]).keys()
    with pytest.raises(allhands.ConfigError, match="coordinator must be set"):
        allhands.Status.fetch()


def test_torch_gives_each_groups_stats_and_one_trace_has_them_all(tmp_path):
    pytest.importorskip("torch")

    def program():
        import allhands.torch
        import torch
        import torch.distributed as dist

        dist.init_process_group("allhands")
        pair = dist.new_group([0, 1])
        dist.all_reduce(torch.ones(3), group=pair, async_op=True).wait()
        dist.broadcast(torch.ones(5), 0)
        for group, name in (pair, "all_reduce"), (None, "broadcast"):
            call = allhands.torch.stats(group).recent_calls[-1]
            assert call.name == name and call.seconds > 0
        dist.destroy_process_group()

    trace, path = tmp_path / "trace.json", script(tmp_path, program)
    line = [*COMMAND, "run", "-n2", "--trace", trace, "--", sys.executable, path]
    subprocess.run(line, check=True, timeout=PATIENCE)
    events = json.loads(trace.read_text())["traceEvents"]
    name = "all_reduce(3 x f32, Sum) among ranks 0, 1"
    sums = {it["tid"]: it["args"]["source"] for it in events if it["name"] == name}
    assert sums == dict.fromkeys([0, 1], f"{path}:9")
