"""On 2 ranks, `tools.py BACKEND FOLDER TOOL...` uses each tool and saves each rank's results."""

import os
import sys

import torch
import torch.distributed as dist
from torch import nn

backend, folder, *tools = sys.argv[1:]
rank = int(os.environ["RANK"])
if backend == "allhands" and torch.__version__ < (2, 14):
    import allhands.torch  # noqa: F401


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 8))


def rows(count, seed):
    return torch.randn(count, 8, generator=torch.Generator().manual_seed(seed))


def train(model, seed=rank):
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    for step in range(6):
        inputs = rows(4, 10 * step + seed)
        optimizer.zero_grad()
        nn.functional.mse_loss(model(inputs), inputs.sin()).backward()
        optimizer.step()
    return optimizer


def whole(model):
    return [
        getattr(it, "full_tensor", it.clone)().detach() for it in model.parameters()
    ]


def mesh():
    return dist.init_device_mesh("cpu", (2,))


def fsdp2():
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    model, policy = network(), MixedPrecisionPolicy(reduce_dtype=torch.float64)
    for module in model[0], model[2], model:
        fully_shard(module, mesh=mesh(), mp_policy=policy)
    train(model)
    norm = nn.utils.clip_grad_norm_(model.parameters(), 1).full_tensor()
    return whole(model), norm


def dtensor():
    from torch.distributed.tensor import Partial, Replicate, Shard, distribute_tensor
    from torch.distributed.tensor import parallel as tp

    plan = {"0": tp.ColwiseParallel(), "2": tp.RowwiseParallel()}
    grid = dist.init_device_mesh("cpu", (1, 2), mesh_dim_names=("dp", "tp"))
    model = tp.parallelize_module(network(), grid["tp"], plan)
    train(model, seed=0)
    uneven = distribute_tensor(rows(5, 0), grid["tp"], [Shard(0)])
    moved = [uneven.redistribute(placements=[it]) for it in (Shard(1), Replicate())]
    total = uneven.sum(0)
    assert total.placements == (Partial(),)
    moved.append(total.redistribute(placements=[Shard(0)]))
    return whole(model), [it.to_local() + 0 for it in moved]


def checkpoint():
    from torch.distributed import checkpoint
    from torch.distributed.checkpoint.state_dict import get_state_dict
    from torch.distributed.fsdp import fully_shard

    model = fully_shard(network(), mesh=mesh())
    weights, moments = get_state_dict(model, train(model))
    path = f"{folder}/{backend}-checkpoint"
    checkpoint.save({"weights": weights, "moments": moments}, checkpoint_id=path)
    unsharded = network()
    checkpoint.load({"weights": unsharded.state_dict()}, checkpoint_id=path)
    torch.testing.assert_close(whole(unsharded), whole(model), rtol=0, atol=0)
    return whole(unsharded)


def pipelining():
    from torch.distributed.pipelining import PipelineStage, Schedule1F1B

    part = [network()[:2], network()[2:]][rank]
    stage = PipelineStage(part, rank, 2, torch.device("cpu"))
    schedule = Schedule1F1B(stage, n_microbatches=4, loss_fn=nn.functional.mse_loss)
    optimizer = torch.optim.SGD(part.parameters(), lr=0.1)
    for step in range(4):
        optimizer.zero_grad()
        inputs = rows(8, step)
        schedule.step(target=inputs.sin()) if rank else schedule.step(inputs)
        optimizer.step()
    return whole(part)


def compiled():
    from torch._inductor import config

    # Or it first compiles and loads a probe for each vector extension that the processor has.
    config.cpp.vec_isa_ok = False

    @torch.compile(fullgraph=True)
    def total(values):
        doubled = 2 * values
        dist.all_reduce(doubled)
        return doubled + 1

    model = nn.parallel.DistributedDataParallel(network())
    train(torch.compile(model))
    return whole(model), total(rows(2, rank))


def accelerate():
    from accelerate import Accelerator

    accelerator, model = Accelerator(cpu=True), network()
    assert accelerator.num_processes == 2
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    loader = torch.utils.data.DataLoader(rows(30, 0), batch_size=4, shuffle=True)
    model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
    seen = []
    for inputs in loader:
        optimizer.zero_grad()
        accelerator.backward(nn.functional.mse_loss(model(inputs), inputs.sin()))
        optimizer.step()
        seen.append(accelerator.gather_for_metrics(inputs))
    return whole(model), torch.cat(seen)


def trainer():
    import transformers

    torch.manual_seed(0)
    shape = {"vocab_size": 32, "n_positions": 8, "n_embd": 8, "n_layer": 1, "n_head": 2}
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(**shape))
    texts = [{"input_ids": it, "labels": it} for it in torch.randint(32, (18, 8))]
    arguments = transformers.TrainingArguments(
        f"{folder}/{backend}-trainer",
        use_cpu=True,
        per_device_train_batch_size=2,
        gradient_accumulation_steps=2,
        num_train_epochs=2,
        learning_rate=0.01,
        disable_tqdm=True,
    )
    trainer = transformers.Trainer(
        model, arguments, train_dataset=texts, eval_dataset=texts
    )
    assert arguments.world_size == 2
    return trainer.train().training_loss, trainer.evaluate()["eval_loss"], whole(model)


def lightning():
    import lightning
    from lightning.pytorch.strategies import DDPStrategy

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.network = network()

        def training_step(self, inputs):
            loss = nn.functional.mse_loss(self.network(inputs), inputs.sin())
            self.log("loss", loss, sync_dist=True)
            return loss

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.1)

    trainer = lightning.Trainer(
        accelerator="cpu",
        devices=2,
        strategy=DDPStrategy(process_group_backend=backend),
        max_epochs=2,
        default_root_dir=f"{folder}/{backend}-lightning",
        logger=False,
        enable_progress_bar=False,
    )
    trainer.fit(model := Module(), torch.utils.data.DataLoader(rows(32, 0), 4))
    return whole(model), trainer.callback_metrics["loss"]


if tools != ["lightning"]:
    dist.init_process_group(backend)
results = {tool: globals()[tool]() for tool in tools}
assert (dist.get_backend(), dist.get_world_size()) == (backend, 2)
torch.save(results, f"{folder}/{backend}-{rank}.pt")
dist.destroy_process_group()
