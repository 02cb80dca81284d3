"""`training.py FOLDER` trains in each way through faults, and compares with plain PyTorch in one process.

A restarted rank skips the ways that are done.
"""

import os
import signal
import sys
import time
from functools import partial
from pathlib import Path

import allhands.torch
import torch
import torch.distributed as dist
from allhands.torch import ShardedTraining, Training, _recovery
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, TensorDataset, default_collate

FOLDER, STEPS, SEED = Path(sys.argv[1]), 12, 3
# In the ways that have a kill, the frozen parameter is trained once this many steps are done.
FROZEN_STEPS = 4
torch.set_default_dtype(torch.float64)
torch.manual_seed(0)
# Rows of 4 tokens, of which a different number count in each row.
DATA = TensorDataset(torch.randn(21, 4, 5), torch.randint(-2, 3, (21, 4)).clamp(min=-1))
DATA.tensors[1][:, 0] = 1


def new_sampler():
    """Its last batch has one sample, so two ranks get none."""
    return allhands.Sampler(len(DATA), 10, seed=SEED)


def new_network():
    layers = nn.Linear(5, 7), nn.BatchNorm1d(4), nn.Dropout(0.3), nn.Linear(7, 3)
    network = nn.Sequential(*layers)
    # It gives the optimizer a parameter without state.
    network[0].bias.requires_grad_(False)
    return network


def with_optimizer(model, make=torch.optim.AdamW):
    optimizer = make(model.parameters(), lr=0.05)
    return (
        model,
        optimizer,
        torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.05, STEPS + 1),
    )


def loss(model, batch):
    inputs, targets = batch
    mean = nn.functional.cross_entropy(model(inputs).mT, targets, ignore_index=-1)
    return allhands.Mean(mean, (targets >= 0).sum())


def in_one_process(unfreezes):
    """The final state, and each step's loss."""
    torch.manual_seed(SEED)
    (network, optimizer, scheduler), losses = with_optimizer(new_network()), []
    sampler = new_sampler()
    for _ in range(STEPS):
        optimizer.zero_grad()
        total = tokens = 0
        for number, micro_batch in enumerate(
            it for r in range(3) for it in sampler.share(r, 3)
        ):
            # The statistics follow the first micro-batch alone.
            network[1].track_running_stats = number == 0
            torch.manual_seed(micro_batch.seed)
            part = loss(
                network, default_collate([DATA[it] for it in micro_batch.indices])
            )
            total, tokens = total + part.value * part.count, tokens + part.count
        (total / tokens).backward()
        nn.utils.clip_grad_norm_(network.parameters(), 0.5)
        optimizer.step()
        scheduler.step()
        sampler.advance()
        if unfreezes and sampler.step == FROZEN_STEPS:
            network.requires_grad_()
        losses.append((total / tokens).item())
    return network.state_dict(), losses


def is_first_time(event):
    is_new = not (FOLDER / event).exists()
    (FOLDER / event).touch()
    return is_new


def fail_after(name, then=lambda: None):
    """Makes the next blocking call of that name succeed, but look failed on this rank."""
    call = getattr(dist, name)

    def fail(*arguments, **options):
        if options:
            return call(*arguments, **options)
        setattr(dist, name, call)
        call(*arguments)
        then()
        dist.group.WORLD.member.abort("a planned failure")
        raise allhands.AbortedError("a planned failure")

    setattr(dist, name, fail)


def train(way, training, is_killed, steps=STEPS):
    """Returns the size and the first step of each group."""

    def faulty_loss(model, batch):
        if training.rank == 0 and training.step == 2 and is_first_time(f"{way}-behind"):
            if isinstance(training, Training):
                # The others make this call once they have applied the step.
                fail_after("all_reduce", then=_recovery.has_newcomers)
                fail_after("broadcast")
            else:
                fail_after("all_reduce")
        mean = loss(model, batch)
        if (
            is_killed
            and (training.rank, training.step) == (0, 6)
            and is_first_time(f"{way}-kill")
        ):
            mean.value.register_hook(lambda _: os.kill(os.getpid(), signal.SIGKILL))
        return mean

    def after_step(_):
        assert abs(training.loss - losses[training.step - 1]) < 1e-9, (
            way,
            training.step,
        )
        if is_killed and training.step == FROZEN_STEPS:
            # Left to itself, FSDP would keep gathered copies of the root's parameters after this pass.
            with torch.no_grad():
                training.model.eval()(DATA.tensors[0])
            training.model.train().requires_grad_()
        while (training.step, training.world_size) == (
            9,
            2,
        ) and not _recovery.has_newcomers():
            time.sleep(0.05)

    def on_group(_):
        groups.append((training.world_size, training.step))

    groups, (weights, losses) = [], expected[is_killed]
    training.run(faulty_loss, steps=steps, on_group=on_group, after_step=after_step)
    if steps == STEPS:
        ours = training.model.state_dict().values()
        ours = [it.full_tensor() if hasattr(it, "full_tensor") else it for it in ours]
        torch.testing.assert_close(ours, [*weights.values()], rtol=0, atol=1e-7)
    return groups


def options(way):
    return {
        "load": lambda indices: DataLoader(DATA, batch_sampler=indices),
        "max_grad_norm": 0.5,
        "scaler": torch.GradScaler("cpu", growth_interval=2),
        "checkpoints": FOLDER / f"{way}-checkpoints",
        "checkpoint_every": 4,
    }


def replicated(way, **ddp_options):
    def wrap(network):
        model = DistributedDataParallel(network, **ddp_options)
        model.register_comm_hook(None, allreduce_hook)
        return model

    torch.manual_seed(SEED + dist.get_rank())
    network = new_network()
    # A fused optimizer needs its state in the weight's own order in memory, as with `channels_last`.
    network[3].weight.data = network[3].weight.data.T.contiguous().T
    _, optimizer, scheduler = with_optimizer(
        network, partial(torch.optim.AdamW, fused=True)
    )
    return Training(
        network,
        optimizer,
        new_sampler(),
        scheduler=scheduler,
        wrap=wrap,
        **options(way),
    )


def assert_ends_on_three(groups, earlier):
    """The restarted rank has seen none of the earlier groups."""
    size, step = groups[-1]
    assert groups[:-1] in (earlier, []) and size == 3 and step >= earlier[-1][1], groups


def ddp():
    groups = train("ddp", replicated("ddp", gradient_as_bucket_view=True), True)
    # Rank 0 has twice failed to get the third step, but no step is repeated.
    assert_ends_on_three(groups, [(3, 0), (3, 3), (2, 6)])


def ddp_resumed():
    train("resumed", replicated("resumed"), False, steps=5)
    assert train("resumed", replicated("resumed", static_graph=True), False) == [(3, 5)]


def fsdp2():
    def build():
        network, mesh = (
            new_network(),
            dist.init_device_mesh("cpu", (dist.get_world_size(),)),
        )
        fully_shard(network[3], mesh=mesh)
        return with_optimizer(fully_shard(network, mesh=mesh))

    # PyTorch's loss scaler does not take sharded gradients in host memory.
    plain = options("fsdp2") | {"scaler": None}
    groups = train("fsdp2", ShardedTraining(build, new_sampler(), **plain), True)
    assert_ends_on_three(groups, [(3, 0), (3, 0), (2, 4)])


def zero():
    def optimizer(parameters, lr):
        return ZeroRedundancyOptimizer(
            parameters, torch.optim.AdamW, lr=lr, betas=(0.9, 0.999)
        )

    def build():
        return with_optimizer(DistributedDataParallel(new_network()), optimizer)

    for steps, groups in (5, [(3, 0), (3, 0)]), (STEPS, [(3, 5)]):
        training = ShardedTraining(build, new_sampler(), **options("zero"))
        assert train("zero", training, False, steps) == groups


expected = {it: in_one_process(it) for it in (False, True)}
dist.init_process_group("allhands")
for way in ddp, ddp_resumed, fsdp2, zero:
    if not (FOLDER / way.__name__).exists():
        way()
        (FOLDER / way.__name__).touch()
        print(way.__name__, "passed")
dist.destroy_process_group()
