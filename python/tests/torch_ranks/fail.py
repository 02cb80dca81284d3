"""Under torchrun, `fail.py FAULT CULPRIT FOLDER` has one rank misbehave, and saves what each raised."""

import json
import os
import signal
import sys
import threading
import time
import traceback
from datetime import timedelta
from pathlib import Path

import allhands.torch
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

fault, culprit, folder = sys.argv[1], int(sys.argv[2]), Path(sys.argv[3])
# torchrun would otherwise race us to end the survivors.
signal.signal(signal.SIGTERM, signal.SIG_IGN)
dist.init_process_group("gloo" if fault.endswith("of_gloo") else "allhands")
rank = dist.get_rank()
is_culprit = rank == culprit


def step(before_backward):
    model = DistributedDataParallel(torch.nn.Linear(4, 4))
    loss = model(torch.ones(4)).sum()
    dist.barrier()
    if is_culprit:
        before_backward()
    loss.backward()


def killed():
    step(lambda: os.kill(os.getpid(), signal.SIGKILL))


def killed_before_a_sub_group():
    dist.barrier()
    if is_culprit:
        os.kill(os.getpid(), signal.SIGKILL)
    dist.barrier(dist.new_group())


def killed_between_a_hooks_calls():
    def twice(_, bucket):
        def again(future):
            if is_culprit:
                os.kill(os.getpid(), signal.SIGKILL)
            return (
                dist.all_reduce(bucket.buffer(), async_op=True).get_future().wait()[0]
            )

        # Rank 0 holds back, so that the others' callbacks run as their calls end.
        if rank == 0:
            for other in 1, 2:
                dist.recv(torch.ones(1), other)
        future = (
            dist.all_reduce(bucket.buffer(), async_op=True).get_future().then(again)
        )
        if rank != 0:
            dist.send(torch.ones(1), 0)
        return future

    model = DistributedDataParallel(torch.nn.Linear(4, 4))
    model.register_comm_hook(None, twice)
    model(torch.ones(4)).sum().backward()


def crashed():
    step(lambda: 1 / 0)


def skipped_a_step():
    step(dist.barrier)


def interrupted():
    def once_it_waits(main):
        def is_waiting():
            stack = traceback.extract_stack(sys._current_frames()[main])
            names = [frame.name for frame in stack]
            # It is running the call itself, or else waiting for the group's thread.
            return "end_backward" in names and names[-1] in ("work", "wait")

        while not is_waiting():
            time.sleep(0.01)
        signal.pthread_kill(main, signal.SIGINT)

    model = DistributedDataParallel(torch.nn.Linear(4, 4))
    if is_culprit:
        watcher = threading.Thread(target=once_it_waits, args=[threading.get_ident()])
        model.module.bias.register_hook(lambda _: watcher.start())
        model(torch.ones(4)).sum().backward()
    dist.recv(torch.ones(1), culprit)


def mismatched():
    dist.all_reduce(torch.ones(5 if is_culprit else 4))


def mismatched_in_a_sub_group():
    group = dist.new_group([1, 2], backend="allhands")
    if rank != 0:
        dist.all_reduce(
            torch.ones(5 if is_culprit else 4), group=group, async_op=True
        ).wait()


mismatched_in_a_sub_group_of_gloo = mismatched_in_a_sub_group


def other_float8_in_a_sub_group():
    group = dist.new_group([1, 2])
    dtype = torch.float8_e5m2 if is_culprit else torch.float8_e4m3fn
    if rank != 0:
        dist.broadcast(torch.ones(4).to(dtype), 1, group)


def other_float8_message_in_a_sub_group():
    group = dist.new_group([1, 2])
    if is_culprit:
        dist.send(torch.ones(4).to(torch.float8_e5m2), 1, group)
    elif rank == 1:
        dist.recv(torch.ones(4).to(torch.float8_e4m3fn), culprit, group)


def crossed_sub_groups():
    groups = [dist.new_group([1, 2], timedelta(seconds=it)) for it in (15, 600)]
    if rank != 0:
        dist.all_reduce(torch.ones(4), group=groups[is_culprit])
    dist.barrier()


def averaged():
    dist.all_reduce(
        torch.ones(4), dist.ReduceOp.AVG if is_culprit else dist.ReduceOp.SUM
    )


def crashed_with_calls_queued():
    try:
        if is_culprit:
            dist.all_reduce(torch.ones(4), async_op=True)
            raise ZeroDivisionError
        dist.recv(torch.ones(1), culprit)
    finally:
        dist.destroy_process_group()


def without_values():
    dist.all_reduce(torch.ones(4, device="meta" if is_culprit else "cpu"))


try:
    globals()[fault]()
except (allhands.Error, KeyboardInterrupt) as error:
    report = [type(error).__name__, getattr(error, "ranks", None), str(error)]
    (folder / f"{rank}.json").write_text(json.dumps(report))
