"""One process of a job of `language_model.py`. Its arguments are MODEL METHOD FAULT FOLDER."""

import os
import signal
import sys
import time
from pathlib import Path
from typing import Any

import allhands.torch
import torch
import torch.distributed as dist
import transformers
from allhands.torch._recovery import has_newcomers
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel

STEPS, FATAL_STEP, STEPS_PER_CHECKPOINT, LAST_STEP_ON_TWO = 6, 3, 2, 4
# No group can share out a batch evenly, and the rows have different numbers of tokens.
ROWS, BATCH_SIZE, TOKENS = 14, 7, 24
TEXT = Path(__file__).parents[2] / "LICENSE-APACHE"
ADAMW: dict[str, Any] = {"lr": 1e-4, "fused": True}
IGNORED = -100

model_name, method, fault = sys.argv[1:4]
folder = Path(sys.argv[4])
device = "cuda" if torch.cuda.is_available() else "cpu"
sampler = allhands.Sampler(ROWS, BATCH_SIZE)
losses: dict[int, float] = {}
outcome: dict[str, Any] = {"sizes": [], "held_up": None}


def pretrained() -> Any:
    """It comes with dropout turned off, so whole batches and micro-batches give the same loss."""
    network: Any = transformers.AutoModelForCausalLM.from_pretrained(model_name)
    return network.to(device)


def loss(model: Any, rows: list[int]) -> allhands.Mean:
    mean = model(input_ids=tokens[rows], labels=labels[rows]).loss
    is_fatal = fault == "kill" and sampler.step == FATAL_STEP and dist.get_rank() == 0
    if is_fatal and not (folder / "killed").exists():
        # By then, the gradients of the later layers are on their way.
        network = getattr(model, "module", model)
        network.get_input_embeddings().weight.register_hook(die)
    return allhands.Mean(mean, (labels[rows, 1:] != IGNORED).sum())


def die(_: object) -> None:
    (folder / "killed").write_text(str(time.time()))
    os.kill(os.getpid(), signal.SIGKILL)


def weights_of(model: Any) -> torch.Tensor:
    whole = (it.full_tensor() if method == "fsdp2" else it for it in model.parameters())
    return torch.nn.utils.parameters_to_vector(whole).detach().cpu()


def train_alone() -> torch.Tensor:
    network = pretrained()
    start, optimizer = (
        weights_of(network),
        torch.optim.AdamW(network.parameters(), **ADAMW),
    )
    for step in range(STEPS):
        optimizer.zero_grad()
        mean = loss(network, sampler.share(0, 1)[0].indices.tolist()).value
        mean.backward()
        optimizer.step()
        sampler.advance()
        losses[step] = mean.item()
    outcome["moved"] = torch.dist(start, weights_of(network))
    return weights_of(network)


def build() -> tuple[Any, Any]:
    network = pretrained()
    if method == "zero":
        model = DistributedDataParallel(network)
        return model, ZeroRedundancyOptimizer(
            model.parameters(), torch.optim.AdamW, **ADAMW
        )
    mesh = dist.init_device_mesh(device, (dist.get_world_size(),))
    for module in network.modules():
        if type(module).__name__ in network._no_split_modules:
            fully_shard(module, mesh=mesh)
    fully_shard(network, mesh=mesh)
    return network, torch.optim.AdamW(network.parameters(), **ADAMW)


def with_compression(network: torch.nn.Module) -> torch.nn.Module:
    model = DistributedDataParallel(network, init_sync=False)
    model.register_comm_hook(
        allhands.torch.CompressionState("int8"), allhands.torch.compress_hook
    )
    return model


def on_group(training: Any) -> None:
    outcome["sizes"].append(training.world_size)
    if training.world_size == 2:
        outcome["held_up"] = time.time() - float((folder / "killed").read_text())


def after_step(training: Any) -> None:
    losses[training.step - 1] = training.loss
    # The training is so short that it must wait for the restarted rank.
    while (training.step, training.world_size) == (
        LAST_STEP_ON_TWO,
        2,
    ) and not has_newcomers():
        time.sleep(0.1)


def train_in_group() -> torch.Tensor:
    training: allhands.torch.Training | allhands.torch.ShardedTraining
    if method in ("fsdp2", "zero"):
        training = allhands.torch.ShardedTraining(
            build, sampler, checkpoints=folder, checkpoint_every=STEPS_PER_CHECKPOINT
        )
    else:
        network, wrap = pretrained(), with_compression if method == "int8" else None
        optimizer = torch.optim.AdamW(network.parameters(), **ADAMW)
        training = allhands.torch.Training(network, optimizer, sampler, wrap=wrap)
    training.run(loss, steps=STEPS, on_group=on_group, after_step=after_step)
    return weights_of(training.model)


if method == "int8":
    # Nothing is compressed within a host.
    os.environ["ALLHANDS_HOST"] = f"host-{os.environ['RANK']}"
if device == "cuda":
    torch.cuda.set_device(int(os.environ.get("RANK", "0")) % torch.cuda.device_count())
transformers.logging.disable_progress_bar()  # type: ignore[no-untyped-call]
tokenizer: Any = transformers.AutoTokenizer.from_pretrained(model_name)
text = tokenizer.encode(" ".join(TEXT.read_text().split()), verbose=False)
tokens = torch.tensor(text[: ROWS * TOKENS], device=device).view(ROWS, TOKENS)
labels = tokens.clone()
for row in range(ROWS):
    labels[row, TOKENS - row :] = IGNORED

if method != "alone":
    dist.init_process_group("allhands")
outcome["weights"] = train_alone() if method == "alone" else train_in_group()
if method == "alone" or dist.get_rank() == 0:
    torch.save(outcome | {"losses": [*losses.values()]}, folder / "outcome.pt")
