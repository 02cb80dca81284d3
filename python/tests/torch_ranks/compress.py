"""Trains with the compression hook, on ranks that pass for hosts of their own."""

import io
import itertools
import os
import pickle

os.environ["ALLHANDS_HOST"] = f"host-{os.environ['RANK']}"

import torch
import torch.distributed as dist
from allhands.torch import CompressionState, compress_hook
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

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


class Terms(nn.Module):
    """Parameters whose gradients are the arguments. `None` leaves a parameter unused."""

    def __init__(self, dtypes):
        super().__init__()
        self.terms = nn.ParameterList(torch.ones(200, dtype=it) for it in dtypes)

    def forward(self, *factors):
        pairs = zip(self.terms, factors, strict=True)
        return sum((term * it).real.sum() for term, it in pairs if it is not None)


def hooked(compression, dtypes=(torch.float32,) * 2, **options):
    model = DistributedDataParallel(Terms(dtypes), **options)
    model.register_comm_hook(CompressionState(compression), compress_hook)
    return model


def step(model, *factors, set_to_none=True):
    model.zero_grad(set_to_none)
    model(*factors).backward()
    return [it.grad for it in model.parameters()]


torch.manual_seed(rank)
noise = torch.randn(200)
dist.all_reduce(mean := noise.clone(), dist.ReduceOp.AVG)

# A skipped step leaves nothing behind, whichever bucket has overflowed and however that one travels.
for dtype, bad in itertools.product((torch.float32, torch.float64), (0, 1)):
    dtypes = [torch.float32, torch.float32]
    dtypes[bad] = dtype
    fresh, model = (
        hooked("int4", dtypes, bucket_cap_mb=1e-4, find_unused_parameters=True)
        for _ in range(2)
    )
    factors = [noise, noise]
    factors[bad] = float("inf") if rank else noise
    step(model, *factors)
    assert_close(step(model, noise, noise), step(fresh, noise, noise), rtol=0, atol=0)

# One rank's spike does not return in the next step, even if the other rank has no gradient by then.
for compression, scale, share, usual in itertools.product(
    ("bf16", "int8", "int4"), (1e-25, 1, 1e25), (1, 0), (0, 20)
):
    model = hooked(compression)
    for size in [1] * usual + [1e6 if rank else 1] * 3 + [1 if rank else share]:
        found, _ = step(model, size * scale * noise, size * scale * noise)
    dist.all_reduce(expected := size * noise, dist.ReduceOp.AVG)
    case = compression, scale, share, usual
    assert (found / scale - expected).norm() < 0.5 * noise.norm(), case

# A small gradient beside a large one arrives in the end, however its parameter is left unused.
for is_view, set_to_none, accumulates in itertools.product((False, True), repeat=3):
    model = hooked("int8", find_unused_parameters=True, gradient_as_bucket_view=is_view)
    total = 0
    for _ in range(40):
        small, _ = step(model, 0.03, 10, set_to_none=set_to_none)
        if accumulates:
            model(None, -9.9).backward()
        total += small.clone()
        if not accumulates:
            small, _ = step(model, None, 0.1, set_to_none=set_to_none)
            total += 0 if small is None else small
    assert (total - 40 * 0.03).abs().max() < 0.12, (is_view, set_to_none, accumulates)

# So it does if only one rank ever uses the parameter, though the other rounds a part of its sum.
model = hooked("int8", find_unused_parameters=True)
uneven = torch.tensor([10.0, 0.03]).repeat(100)
total = sum(step(model, uneven if rank else None, 1)[0] for _ in range(40))
assert (total - 20 * uneven).abs().max() < 0.1

# So it does from a rank whose gradients are always far smaller than the other's.
model = hooked("int8", [torch.float32])
own = torch.tensor([10.0, 0.0] if rank else [0.0, 0.002]).repeat(100)
total = sum(step(model, own)[0] for _ in range(200))
assert (total[1::2] - 200 * 0.001).abs().max() < 0.06

found, _ = step(hooked("int4", [torch.complex64, torch.float32]), noise * 1j, noise)
assert_close(found, -1j * mean)
found, _ = step(hooked("int8"), 1e-36 * noise, 1e-36 * noise)
assert (found * 1e36 - mean).norm() < 0.02 * mean.norm()

model = hooked("int8")
with model.join():
    for _ in range(1 + 2 * rank):
        found, _ = step(model, noise, noise)
assert not rank or (found - noise / 2).norm() < 0.02 * noise.norm()
print("passed")
dist.destroy_process_group()
