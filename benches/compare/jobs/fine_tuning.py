"""`fine_tuning.py [METHOD...]`: a step of fine-tuning distilgpt2 under DDP, ZeRO and FSDP2.

PyTorch's fake backend sends nothing, so its step is the step with no communication. The model is
downloaded from Hugging Face.
"""

import gc
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import torch
import torch.distributed as dist
import transformers
from torch.distributed.algorithms.ddp_comm_hooks.debugging_hooks import noop_hook
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel
from torch.testing._internal.distributed import fake_pg  # noqa: F401
from turns import in_turn, ratio, report

MODEL, TEXT = "distilbert/distilgpt2", Path(__file__).parents[3] / "LICENSE-APACHE"
METHODS = "DDP", "ZeRO", "FSDP2"
TOKENS, ROUNDS = 64, 9
ADAMW: dict[str, Any] = {"lr": 1e-5, "fused": True}
MOST_SLOWDOWN = 1.10


def build(method: str, group: dist.ProcessGroup) -> tuple[Any, torch.optim.Optimizer]:
    model: Any = transformers.AutoModelForCausalLM.from_pretrained(MODEL)
    if method == "FSDP2":
        mesh = dist.DeviceMesh.from_group(group, "cpu")
        for module in *model.transformer.h, model:
            fully_shard(module, mesh=mesh)
    else:
        model = DistributedDataParallel(model, process_group=group, init_sync=False)
        if dist.get_backend(group) == "fake":
            model.register_comm_hook(None, noop_hook)
    if method == "ZeRO":
        return model, ZeroRedundancyOptimizer(
            model.parameters(), torch.optim.AdamW, group, **ADAMW
        )
    return model, torch.optim.AdamW(model.parameters(), **ADAMW)


def training_step(
    method: str, group: dist.ProcessGroup, row: torch.Tensor, losses: list[float]
) -> Callable[[], None]:
    model, optimizer = build(method, group)

    def step() -> None:
        optimizer.zero_grad()
        loss = model(input_ids=row, labels=row).loss
        loss.backward()
        optimizer.step()
        losses.append(loss.item())

    # DDP lays its buckets out anew in the second step, which `in_turn` does not count.
    step()
    return step


def slowdown(
    method: str, groups: dict[str, dist.ProcessGroup], row: torch.Tensor
) -> float:
    losses: dict[str, list[float]] = {name: [] for name in groups}
    make = partial(training_step, method, row=row)
    times = in_turn(
        {name: make(it, losses=losses[name]) for name, it in groups.items()}, ROUNDS
    )
    torch.testing.assert_close(losses["allhands"], losses["Gloo"], rtol=0, atol=1e-3)
    millis = " | ".join(f"{median(it) * 1e3:.0f} ms" for it in times.values())
    to_gloo, to_fake = (ratio(times, "allhands", it) for it in ("Gloo", "fake"))
    report(f"| {method} | {millis} | {to_gloo:.2f} | {to_fake:.2f} |")
    return to_fake


def main(methods: list[str]) -> None:
    if unknown := set(methods) - set(METHODS):
        sys.exit(f"there is no method {min(unknown)}")
    transformers.logging.disable_progress_bar()  # type: ignore[no-untyped-call]
    tokenizer: Any = transformers.AutoTokenizer.from_pretrained(MODEL)
    tokens = tokenizer.encode(" ".join(TEXT.read_text().split()), verbose=False)
    dist.init_process_group("allhands")
    row = torch.tensor([tokens[dist.get_rank() * TOKENS :][:TOKENS]])
    groups = {
        "fake": dist.new_group(backend="fake"),
        "Gloo": dist.new_group(backend="gloo"),
        "allhands": dist.group.WORLD,
    }
    report("| Method | No communication | Gloo | allhands | Over Gloo | Over none |")
    report("|---|--:|--:|--:|--:|--:|")
    slowdowns = []
    for method in methods:
        slowdowns.append(slowdown(method, groups, row))
        # The three models take several gigabytes, and their hooks hold them in cycles.
        gc.collect()
    dist.destroy_process_group()
    if max(slowdowns) > MOST_SLOWDOWN:
        sys.exit(f"the target of {MOST_SLOWDOWN} was missed")


if __name__ == "__main__":
    main(sys.argv[1:] or [*METHODS])
