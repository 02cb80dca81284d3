"""A ResNet-18 step under `allhands.torch.Training`, beside the same step in a plain DDP loop.

The plain step is made in `after_step`, so that the two take turns.
"""

import sys
import time
from pathlib import Path
from statistics import median

import allhands.torch
import torch
import torch.distributed as dist
from torch import nn
from turns import report

sys.path.append(str(Path(__file__).parents[1] / "workers"))
from resnet import resnet18

# Small images and batches make the step short, and so make the loop's own time count the most.
IMAGES_PER_RANK, PIXELS, STEPS, WARM_UP, TARGET = 16, 32, 200, 5, 1.02

dist.init_process_group("allhands")
rank, size = dist.get_rank(), dist.get_world_size()
images, labels = torch.randn(1024, 3, PIXELS, PIXELS), torch.randint(10, [1024])
network, plain = resnet18(10), nn.parallel.DistributedDataParallel(resnet18(10))
optimizer, plain_optimizer = (
    torch.optim.SGD(it.parameters(), lr=0.001, momentum=0.9) for it in (network, plain)
)
# The time at which each step ended, by turns under `Training` and in the plain loop.
ends: list[float] = []


def loss(model: nn.Module, rows: list[int]) -> torch.Tensor:
    return nn.functional.cross_entropy(model(images[rows]), labels[rows])


def end_step() -> None:
    dist.barrier()
    ends.append(time.perf_counter())


def plain_step(_: object) -> None:
    end_step()
    plain_optimizer.zero_grad()
    loss(plain, torch.randint(len(images), [IMAGES_PER_RANK]).tolist()).backward()
    plain_optimizer.step()
    end_step()


sampler = allhands.Sampler(len(images), IMAGES_PER_RANK * size)
training = allhands.torch.Training(network, optimizer, sampler)
training.run(loss, steps=STEPS, after_step=plain_step)

seconds = torch.tensor(ends, dtype=torch.float64).diff()[2 * WARM_UP :].tolist()
plains, ours = seconds[::2], seconds[1::2]
ratio = median(a / b for a, b in zip(ours, plains))
report(
    f"ResNet-18 step: {1e3 * median(ours):.1f} ms under Training, and "
    f"{1e3 * median(plains):.1f} ms in a plain loop; ratio {ratio:.3f}, target {TARGET}"
)
dist.destroy_process_group()
sys.exit(rank == 0 and ratio > TARGET)
