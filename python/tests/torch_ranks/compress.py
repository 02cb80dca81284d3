"""Trains with the compression hook, on ranks that pass for hosts of their own."""

import io
import os
import pickle

os.environ["ALLHANDS_HOST"] = f"host-{os.environ['RANK']}"

import torch
import torch.distributed as dist
from allhands.torch import CompressionState, compress_hook
from torch import nn
from torch.nn.parallel import DistributedDataParallel

dist.init_process_group("allhands")
rank = dist.get_rank()


def parallel(state, dtype=torch.float32):
    torch.manual_seed(0)
    layers = nn.Sequential(nn.Linear(50, 300), nn.Tanh(), nn.Linear(300, 7)).to(dtype)
    model = DistributedDataParallel(layers, bucket_cap_mb=0.005)
    if state:
        model.register_comm_hook(state, compress_hook)
    return model


def gradients(model, steps, scale=1.0):
    """Their sum over some steps that all have the same inputs and weights."""
    torch.manual_seed(rank)
    inputs, total = torch.randn(8, 50).to(next(model.parameters()).dtype), 0
    for _ in range(steps):
        model.zero_grad()
        (model(inputs).square().mean() * scale).backward()
        total = total + torch.cat([it.grad.flatten() for it in model.parameters()])
    return total


def error(total, steps):
    return float((total - steps * exact).norm() / exact.norm())


exact = gradients(parallel(None), 1)
assert 0.03 < error(gradients(parallel(CompressionState("int4")), 1), 1) < 0.2

# What was sent and what is owed add up to the exact total, through a rearrangement of the
# buckets, a checkpoint, and the first step after it, which has the first arrangement again.
state = CompressionState("int4")
total = gradients(parallel(state), 3)
torch.save(state.state_dict(), file := io.BytesIO())
file.seek(0)
restored = CompressionState("bf16")
restored.load_state_dict(torch.load(file))
restored = pickle.loads(pickle.dumps(restored))
model = parallel(restored)
total += gradients(model, 3)
owed = restored.state_dict()["residuals"]
by_parameter = [owed[str(restored._numbers[it])] for it in model.parameters()]
dist.all_reduce(owed := torch.cat(by_parameter), dist.ReduceOp.AVG)
assert error(total + owed, 6) < 1e-4 and error(total, 6) > 0.03

assert not gradients(model, 1, scale=float("inf") if rank else 1.0).isfinite().all()
assert error(gradients(model, 1), 1) < 0.3

doubles = gradients(parallel(CompressionState("int4"), torch.float64), 1)
assert error(doubles, 1) < 1e-5
print("passed")
dist.destroy_process_group()
