"""Under torchrun, `train.py BACKEND FOLDER` trains in several ways and saves each rank's models."""

import sys

import allhands.torch  # noqa: F401
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import checkpoint
from torch.distributed._shard import sharded_tensor
from torch.distributed._shard.sharding_spec import ChunkShardingSpec
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel

backend, folder = sys.argv[1:]
dist.init_process_group(backend)
rank = dist.get_rank()


class Model(nn.Module):
    def __init__(self, sparse=False, branches=True):
        super().__init__()
        self.body = nn.Sequential(
            nn.Conv2d(1, 8, 3, bias=False), nn.BatchNorm2d(8), nn.Tanh(), nn.Flatten()
        )
        self.head = nn.Linear(8 * 6 * 6, 4)
        self.offsets = nn.Embedding(10, 4, sparse=sparse)
        self.sometimes = nn.Linear(4, 4) if branches else None
        self.never = nn.Linear(4, 4) if branches else None

    def forward(self, images, step):
        scores = (
            self.head(self.body(images))
            + self.offsets(torch.tensor([step % 10, rank]))[1]
        )
        is_taken = self.sometimes is not None and (step + rank) % 4 == 0
        return self.sometimes(scores) if is_taken else scores


def train(model, steps=12, optimizer=None):
    optimizer = optimizer or torch.optim.SGD(model.parameters(), lr=0.05)
    for step in range(steps):
        images = torch.randn(16, 1, 8, 8) + rank
        labels = images[:, 0, :4].sum(dim=2).argmax(dim=1)
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(images, step), labels).backward()
        optimizer.step()
    return model.state_dict()


def parallel(model, **options):
    return DistributedDataParallel(model, bucket_cap_mb=0.001, **options)


# Ranks start with different weights, so the first broadcast counts too.
torch.manual_seed(rank)
models = {"unused": train(parallel(Model(), find_unused_parameters=True))}
models["sparse"] = train(parallel(Model(sparse=True, branches=False)))
models["static"] = train(
    parallel(Model(branches=False), static_graph=True, gradient_as_bucket_view=True)
)

model = parallel(Model(branches=False))
model.register_comm_hook(None, default_hooks.allreduce_hook)
zero = ZeroRedundancyOptimizer(
    model.parameters(), torch.optim.SGD, lr=0.05, momentum=0.9
)
models["hook and zero"] = train(model, optimizer=zero)

# Halves are added in another order than Gloo's, so these gradients are whole numbers.
model = parallel(nn.Linear(3, 300))
model._register_builtin_comm_hook(dist.BuiltinCommHookType.FP16_COMPRESS)
model(torch.full((3, 3), rank + 1.0)).sum().backward()
models["fp16"] = [it.grad for it in model.parameters()]

model = parallel(Model(branches=False))
with model.join():
    train(model, steps=4 + rank)
models["uneven"] = model.state_dict()

for name, options in ("active", {"divide_by_initial_world_size": False}), ("fp16", {}):
    model, gradients = parallel(nn.Linear(3, 300)), []
    if name == "fp16":
        model._register_builtin_comm_hook(dist.BuiltinCommHookType.FP16_COMPRESS)
    with model.join(**options):
        for _ in range(2 + rank):
            model.zero_grad()
            model(torch.full((3, 3), rank + 1.0)).sum().backward()
            gradients.append(model.module.weight.grad)
    models[f"uneven, {name}"] = gradients

places = [f"rank:{it}/cpu" for it in range(dist.get_world_size())]
parts = sharded_tensor.rand(ChunkShardingSpec(0, places), 7, 2)
parts.gather(0, whole := None if rank else torch.zeros(7, 2))
models["gathered"] = whole

torch.manual_seed(0)
model = fully_shard(
    Model(branches=False), mesh=init_device_mesh("cpu", (dist.get_world_size(),))
)
train(model)
checkpoint.async_save(model.state_dict(), checkpoint_id=f"{folder}/{backend}").result()
models["sharded"] = {
    name: it.full_tensor().detach() for name, it in model.named_parameters()
}

torch.save(models, f"{folder}/{backend}-{rank}.pt")
dist.destroy_process_group()
