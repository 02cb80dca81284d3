"""On 2 ranks, which may share a GPU and pass for hosts of their own: DDP beside Gloo, and each call."""

import os

os.environ["ALLHANDS_HOST"] = f"host-{os.environ['RANK']}"

import torch
import torch.distributed as dist
from allhands.torch import CompressionState, compress_hook
from torch import nn
from torch.distributed._shard import sharded_tensor
from torch.distributed._shard.sharding_spec import ChunkShardingSpec
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

dist.init_process_group("allhands")
rank, gloo = dist.get_rank(), dist.new_group(backend="gloo")
torch.cuda.set_device(rank % torch.cuda.device_count())


def trained(group, compression=None):
    torch.manual_seed(0)
    layers = nn.Sequential(
        nn.Linear(64, 2048), nn.Tanh(), nn.Linear(2048, 2048), nn.Linear(2048, 1)
    )
    model = DistributedDataParallel(layers.cuda(), process_group=group, bucket_cap_mb=1)
    if compression:
        model.register_comm_hook(CompressionState(compression), compress_hook)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.001)
    torch.manual_seed(rank)
    before = nn.utils.parameters_to_vector(model.parameters())
    for inputs in torch.randn(20, 32, 64, device="cuda"):
        optimizer.zero_grad()
        (model(inputs) - inputs.sum(1, keepdim=True)).square().mean().backward()
        optimizer.step()
    return (nn.utils.parameters_to_vector(model.parameters()) - before).detach()


change = trained(gloo)
assert_close(trained(None), change, rtol=0, atol=0)
assert 0 < (trained(None, "int8") - change).norm() / change.norm() < 0.01


def filled(*values):
    return [torch.full((3,), it, dtype=torch.bfloat16, device="cuda") for it in values]


def firsts(tensors):
    return [it[0].item() for it in tensors]


dist.all_gather(parts := filled(0, 0), *filled(rank + 1))
assert firsts(parts) == [1, 2]
dist.all_to_all(parts, filled(rank, rank + 4))
assert firsts(parts) == [4 * rank, 4 * rank + 1]
dist.reduce_scatter(parts[0], filled(rank, rank + 4))
dist.scatter(parts[1], filled(7, 8) if rank else None, src=1)
assert firsts(parts) == [1 + 8 * rank, 7 + rank]
dist.gather(*filled(rank + 5), None if rank else parts)
assert rank or firsts(parts) == [5, 6]
dist.all_reduce((grid := torch.ones(2, 2, device="cuda"))[:, 0])
assert grid.tolist() == [[2, 1], [2, 1]]

# Under `Join`, rank 1 takes its second step alone.
for builtin, expected in (
    (None, 1),
    (dist.BuiltinCommHookType.FP16_COMPRESS, 1 - rank / 2),
):
    model = DistributedDataParallel(nn.Linear(1, 1).cuda())
    if builtin is not None:
        model._register_builtin_comm_hook(builtin)
    with model.join(divide_by_initial_world_size=False):
        for _ in range(1 + rank):
            model.zero_grad()
            model(torch.ones(1, 1, device="cuda")).sum().backward()
    assert model.module.weight.grad == expected

# The hook keeps the residual of a parameter that no rank has used.
layers = nn.ModuleList(nn.Linear(1, 8, bias=False) for _ in range(2)).cuda()
layers.forward = lambda *inputs: sum(
    f(x).sum() for f, x in zip(layers, inputs, strict=False)
)
model, total = DistributedDataParallel(layers, find_unused_parameters=True), 0
model.register_comm_hook(CompressionState("int8"), compress_hook)
for inputs in [[[10], [0.03]], [[0.1]]] * 40:
    model.zero_grad()
    model(*torch.tensor(inputs, device="cuda")).backward()
    total += 0 if layers[1].weight.grad is None else layers[1].weight.grad
assert (total - 40 * 0.03).abs().max() < 0.12

parts = sharded_tensor.ones(ChunkShardingSpec(0, ["rank:0/cpu", "rank:1/cpu"]), 5)
parts.gather(0, whole := None if rank else torch.zeros(5))
assert rank or whole.sum() == 5
dist.destroy_process_group()
print("passed")
