import copy
import gc
import itertools
import re
import sys
import weakref
from pathlib import Path

import allhands
import pytest
import torch
import torch.distributed as dist
from allhands.torch import ShardedTraining, Training
from support import COMMAND, raises, run
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

HERE = Path(__file__).parent
LAUNCHER = [*COMMAND, "run", "-n", 3, "--min-ranks", 2, "--restarts", 2, "--"]


def test_each_way_of_training_ends_as_one_process_does_in_spite_of_faults(tmp_path):
    program = [sys.executable, HERE / "torch_ranks/training.py", tmp_path]
    output = run(*LAUNCHER, *program, OMP_NUM_THREADS=1)
    assert output.count(" passed") == 4 * 3 and "Traceback" not in output, output
    assert "restart 2 of 2" in output, output


@pytest.fixture
def alone():
    dist.init_process_group("allhands", store=dist.HashStore(), rank=0, world_size=1)
    network = nn.Linear(2, 1)
    yield network, torch.optim.SGD(network.parameters(), lr=0.1)
    dist.destroy_process_group()


def loss(model, _):
    return model(torch.ones(2)).square().sum()


def test_what_would_train_a_separate_model_on_each_rank_is_refused(alone, tmp_path):
    network, optimizer = alone
    with raises(allhands.InvalidInputError, [], "must call the model that it is given"):
        Training(*alone).run(lambda *_: loss(network, None), steps=1)
    with raises(
        allhands.InvalidInputError, [], "must return a DistributedDataParallel"
    ):
        Training(*alone, wrap=lambda it: it).run(loss, steps=1)
    with raises(allhands.InvalidInputError, [], "weight would not be averaged"):
        ShardedTraining(lambda: alone, checkpoints=tmp_path).run(loss, steps=1)
    with raises(allhands.InvalidInputError, [], "pass the network itself"):
        Training(DistributedDataParallel(network), optimizer)
    with raises(allhands.InvalidInputError, [], "parameters that the model lacks"):
        Training(nn.Linear(2, 1), optimizer).run(loss, steps=1)
    with raises(allhands.InvalidInputError, [], "cannot follow such a change"):
        built = DistributedDataParallel(network), optimizer
        ShardedTraining(lambda: built, checkpoints=tmp_path).run(
            loss, steps=2, after_step=lambda _: network.bias.requires_grad_(False)
        )


def sharded(network, sampler, folder):
    def build():
        model = fully_shard(
            copy.deepcopy(network), mesh=dist.init_device_mesh("cpu", (1,))
        )
        return model, torch.optim.SGD(model.parameters(), lr=0.1)

    return ShardedTraining(build, sampler, checkpoints=folder)


def weights_of(model):
    return [
        it.full_tensor() if hasattr(it, "full_tensor") else it
        for it in model.parameters()
    ]


@pytest.mark.parametrize("is_sharded", [False, True])
def test_a_micro_batch_in_which_nothing_counts_changes_nothing(
    alone, tmp_path, is_sharded
):
    def masked(model, rows):
        errors = model(inputs[rows]).square() * mask[rows]
        return allhands.Mean(errors.sum() / mask[rows].sum(), mask[rows].sum())

    inputs, mask = torch.arange(8.0).view(4, 2) / 8, torch.tensor([[1], [0], [1], [0]])
    expected, sampler = (
        copy.deepcopy(alone[0]),
        allhands.Sampler(4, 4, micro_batch_size=1),
    )
    training = (
        sharded(alone[0], sampler, tmp_path)
        if is_sharded
        else Training(*alone, sampler)
    )
    training.run(masked, steps=2)
    for _ in range(2):
        expected.zero_grad()
        masked(expected, range(4)).value.backward()
        torch.optim.SGD(expected.parameters(), lr=0.1).step()
    torch.testing.assert_close(weights_of(training.model), weights_of(expected))


def test_without_a_sampler_a_sharded_rank_draws_from_its_own_seed(alone, tmp_path):
    def draw(model, _):
        draws.append(torch.rand(()).item())
        return loss(model, None)

    draws = []
    for at, seed in enumerate([1, 2, 1]):
        torch.manual_seed(seed)
        sharded(alone[0], None, tmp_path / str(at)).run(draw, steps=1)
    assert draws[0] == draws[2] != draws[1]


def test_a_failure_in_any_call_of_saving_or_loading_shards_loses_nothing(
    alone, tmp_path, monkeypatch
):
    def faulty(call):
        def function(*arguments, **options):
            if next(calls) in fatal:
                dist.group.WORLD.member.abort("a planned failure")
            return call(*arguments, **options)

        return function

    def train(folder):
        for steps in 1, 2:
            training = sharded(alone[0], None, folder)
            training.run(loss, steps=steps)
        return training

    for name in (
        "gather_object",
        "scatter_object_list",
        "all_gather_object",
        "broadcast_object_list",
        "barrier",
    ):
        monkeypatch.setattr(dist, name, faulty(getattr(dist, name)))
    calls, fatal = itertools.count(), []
    expected = weights_of(train(tmp_path / "whole").model)
    # The second training both loads and saves.
    total = next(calls)
    for number in range(total // 2 - 2, total):
        calls, fatal = itertools.count(), [number]
        torch.testing.assert_close(
            weights_of(train(tmp_path / str(number)).model), expected
        )
        assert (tmp_path / f"{number}/step-2").exists() and next(calls) > total


def test_a_failure_in_a_sharded_update_leaves_nothing_in_the_scaler(alone, tmp_path):
    def fail_once(*_):
        if next(calls) == 1:
            dist.group.WORLD.member.abort("a planned failure")
            dist.barrier()

    # A new optimizer may get the address of the old one, by which the scaler knows it.
    network, optimizer = alone
    calls, expected = itertools.count(), copy.deepcopy(network)
    optimizer.register_step_pre_hook(fail_once)
    training = ShardedTraining(
        lambda: (DistributedDataParallel(network), optimizer),
        checkpoints=tmp_path,
        checkpoint_every=1,
        scaler=torch.GradScaler("cpu"),
    )
    training.run(loss, steps=2)
    Training(expected, torch.optim.SGD(expected.parameters(), lr=0.1)).run(
        loss, steps=2
    )
    torch.testing.assert_close(weights_of(network), weights_of(expected))


def test_a_sharded_training_lets_go_of_its_old_groups(alone, tmp_path):
    def fail_once(_):
        groups.append(weakref.ref(dist.group.WORLD.member))
        if len(groups) == 2:
            dist.group.WORLD.member.abort("a planned failure")
            dist.barrier()

    groups = []
    sharded(alone[0], None, tmp_path).run(loss, steps=2, after_step=fail_once)
    gc.collect()
    assert [it() is None for it in groups] == [True, True, False, False]


@pytest.mark.parametrize("name", ["__0_0.distcp", ".metadata"])
def test_damaged_shards_are_refused(alone, tmp_path, name):
    training = sharded(alone[0], None, tmp_path)
    training.run(loss, steps=1)
    weight = weights_of(training.model)[0].detach().numpy().tobytes()
    file = tmp_path / "step-1" / name
    content = file.read_bytes()
    file.write_bytes(
        content.replace(weight, bytes(8)) if weight in content else content[:-1]
    )
    with pytest.raises(allhands.InvalidInputError, match=f"{name} is damaged"):
        sharded(alone[0], None, tmp_path).run(loss, steps=2)


def test_batch_normalisation_over_ranks_is_refused_with_a_sampler(alone):
    network = nn.Sequential(alone[0], nn.SyncBatchNorm(1))

    def wrap(network):
        # DDP itself takes that layer only on a GPU.
        return nn.Sequential(DistributedDataParallel(network[0]), network[1])

    with raises(allhands.InvalidInputError, [], "SyncBatchNorm needs"):
        Training(network, alone[1], allhands.Sampler(1, 1), wrap=wrap).run(
            loss, steps=1
        )


def test_a_failure_in_an_evaluation_does_not_leave_dropout_off(alone):
    def evaluate(training):
        modes.append(training.model.training)
        training.model.eval()
        if len(modes) == 1:
            dist.group.WORLD.member.abort("a planned failure")
        dist.barrier()
        training.model.train(modes[-1])

    modes = []
    Training(*alone).run(loss, steps=2, after_step=evaluate)
    assert modes == [True] * 3


@pytest.mark.parametrize("is_sharded", [False, True])
def test_a_checkpoint_of_another_model_or_optimizer_is_refused(
    alone, tmp_path, is_sharded
):
    def train(layers, kind):
        network = nn.Sequential(*(nn.Linear(2, 2) for _ in range(layers)))
        optimizer = kind(network.parameters(), lr=0.1)
        if is_sharded:
            built = DistributedDataParallel(network), optimizer
            ShardedTraining(lambda: built, checkpoints=tmp_path).run(loss, steps=1)
        else:
            Training(network, optimizer, checkpoints=tmp_path).run(loss, steps=1)

    train(2, torch.optim.Adam)
    with pytest.raises(RuntimeError, match="1.weight"):
        train(1, torch.optim.Adam)
    with raises(allhands.MismatchError, [], "is SGD, but the state is that of Adam"):
        train(2, torch.optim.SGD)
    file = tmp_path / "step-1/state.pt"
    file.write_bytes(file.read_bytes().replace(b"Adam", b"Edam"))
    with raises(allhands.InvalidInputError, [], "state.pt is damaged"):
        train(2, torch.optim.Adam)


def test_other_state_is_saved_too_and_must_not_be_left_out(alone, tmp_path):
    averages = [torch.optim.swa_utils.AveragedModel(alone[0]) for _ in range(2)]
    for steps, average in zip([2, 5], averages):
        training = Training(*alone, state={"average": average}, checkpoints=tmp_path)
        training.run(
            loss,
            steps=steps,
            after_step=lambda _, it=average: it.update_parameters(alone[0]),
        )
    assert averages[1].n_averaged == 5
    with raises(allhands.MismatchError, [], "'state.average'"):
        Training(*alone, checkpoints=tmp_path).run(loss, steps=6)


def test_the_manuals_examples_run(tmp_path):
    manual = (HERE.parents[1] / "docs/training.md").read_text()
    examples = re.findall(r"```python\n(.*?)```", manual, re.DOTALL)
    program = tmp_path / "examples.py"
    program.write_text(
        "\n".join([f"import os; os.chdir({str(tmp_path)!r})", *examples])
    )
    output = run(
        *COMMAND, "run", "-n", 2, "--", sys.executable, program, OMP_NUM_THREADS=1
    )
    assert "epoch 3: loss" in output, output
