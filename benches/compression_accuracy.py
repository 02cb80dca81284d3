"""Trains a small convolutional network on handwritten digits, exactly and with each compression.

    allhands run -n 4 -- python benches/compression_accuracy.py

Prints each one's accuracy on held-out images, and exits with 1 if a mean is over half a point off.
"""

import os
import statistics
import sys
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from allhands.torch import CompressionState, compress_hook
from torch import nn
from torch.nn.parallel import DistributedDataParallel

SEEDS, STEPS, BATCH = range(5), 300, 16
DATA = Path(__file__).parents[1] / "examples/data/digits.csv"

table = torch.from_numpy(np.loadtxt(DATA, np.float32, delimiter=",", skiprows=1))
images, digits = table[:, :-1].reshape(-1, 1, 8, 8) / 16, table[:, -1].long()


def percent_right(seed: int, compression: Any) -> float:
    torch.manual_seed(seed)
    held_out, rows = torch.randperm(len(table)).tensor_split([len(table) // 3])
    network = nn.Sequential(
        nn.Conv2d(1, 16, 3),
        nn.ReLU(),
        nn.Conv2d(16, 32, 3),
        nn.ReLU(),
        nn.Flatten(),
        nn.Linear(32 * 4 * 4, 10),
    )
    model = DistributedDataParallel(network)
    if compression != "exact":
        model.register_comm_hook(CompressionState(compression), compress_hook)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, STEPS)
    rows = rows[dist.get_rank() :: dist.get_world_size()]
    for batch in rows[torch.randint(len(table), (STEPS, BATCH)) % len(rows)]:
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(images[batch]), digits[batch]).backward()
        optimizer.step()
        schedule.step()
    return 100 * float(
        (network(images[held_out]).argmax(1) == digits[held_out]).double().mean()
    )


# Nothing is compressed within a host.
os.environ["ALLHANDS_HOST"] = f"host-{os.environ['RANK']}"
torch.set_num_threads(1)
dist.init_process_group("allhands")
means = {}
for name in "exact", "bf16", "int8", "int4":
    scores = [percent_right(seed, name) for seed in SEEDS]
    means[name] = statistics.mean(scores)
    if dist.get_rank() == 0:
        print(
            f"{name}: {means[name]:.2f}% ({min(scores):.2f} to {max(scores):.2f})",
            flush=True,
        )
dist.destroy_process_group()
sys.exit(any(abs(mean - means["exact"]) > 0.5 for mean in means.values()))
