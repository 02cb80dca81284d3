"""One rank of a job of `language_model.py`. Its arguments are BACKEND METHOD MODEL FOLDER."""

import json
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
from torch.distributed import checkpoint
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel

STEPS, FATAL_STEP, STEPS_PER_CHECKPOINT = 6, 2, 2
# Groups of 2 and of 3 can both share out a step's rows evenly.
ROWS, TOKENS = 6, 24
TEXT = Path(__file__).parents[2] / "LICENSE-APACHE"
ADAMW: dict[str, Any] = {"lr": 1e-4, "fused": True}

backend, method, model_name, folder = sys.argv[1:]
device = "cuda" if torch.cuda.is_available() else "cpu"


def build() -> tuple[Any, Any, Any]:
    """The network, the module to call, and the optimizer."""
    # It comes with dropout turned off, so a loss does not depend on which rank has which rows.
    network: Any = transformers.AutoModelForCausalLM.from_pretrained(model_name)
    network.to(device)
    if method == "fsdp2":
        mesh = dist.init_device_mesh(device, (dist.get_world_size(),))
        for module in network.modules():
            if type(module).__name__ in network._no_split_modules:
                fully_shard(module, mesh=mesh)
        model: Any = fully_shard(network, mesh=mesh)
    else:
        model = DistributedDataParallel(network)
    if method == "int8":
        state = allhands.torch.CompressionState("int8")
        model.register_comm_hook(state, allhands.torch.compress_hook)
    if method == "zero":
        sharded = ZeroRedundancyOptimizer(
            model.parameters(), torch.optim.AdamW, **ADAMW
        )
        return network, model, sharded
    return network, model, torch.optim.AdamW(model.parameters(), **ADAMW)


def state_of(network: Any, optimizer: Any) -> dict[str, torch.Tensor]:
    """The weights and this rank's part of the optimizer's state, under names that suit any group."""
    local = getattr(optimizer, "optim", optimizer)
    if not local.state:
        # A checkpoint is loaded into tensors that exist, and only a step makes these.
        for parameter in network.parameters():
            parameter.grad = torch.zeros_like(parameter)
        local.step()
    state = {}
    for name, parameter in network.named_parameters():
        state[name] = parameter.detach()
        for key, tensor in local.state.get(parameter, {}).items():
            state[f"{name}:{key}"] = tensor
    return state


def train(batch: torch.Tensor) -> bool:
    """Returns whether the training is done, or else the restarted rank has been admitted."""
    network, model, optimizer = build()
    rank, size = dist.get_rank(), dist.get_world_size()
    first = max(
        (int(it.parent.name) for it in Path(folder).glob("*/.metadata")), default=0
    )
    if first:
        checkpoint.load(state_of(network, optimizer), checkpoint_id=f"{folder}/{first}")
    rows = batch[rank::size].contiguous()
    for step in range(first, STEPS):
        optimizer.zero_grad()
        loss = model(input_ids=rows, labels=rows).loss
        if backend == "allhands" and (step, rank, first) == (FATAL_STEP, 0, 0):
            # By then, the gradients of the other layers are on their way.
            network.get_input_embeddings().weight.register_hook(
                lambda _: os.kill(os.getpid(), signal.SIGKILL)
            )
        loss.backward()
        optimizer.step()
        dist.all_reduce(total := loss.detach().cpu())
        if rank == 0:
            with open(f"{folder}/losses", "a") as file:
                print(json.dumps([step, size, total.item() / size]), file=file)
        done = step + 1
        if backend == "allhands" and done % STEPS_PER_CHECKPOINT == 0 and done < STEPS:
            state = state_of(network, optimizer)
            checkpoint.save(state, checkpoint_id=f"{folder}/{done}")
            if size < int(os.environ["WORLD_SIZE"]):
                while not allhands.torch.admit():
                    time.sleep(0.1)
                return False
    return True


if method == "int8":
    # Nothing is compressed within a host.
    os.environ["ALLHANDS_HOST"] = f"host-{os.environ['RANK']}"
if device == "cuda":
    torch.cuda.set_device(int(os.environ["RANK"]) % torch.cuda.device_count())
transformers.logging.disable_progress_bar()  # type: ignore[no-untyped-call]
tokenizer: Any = transformers.AutoTokenizer.from_pretrained(model_name)
tokens = tokenizer.encode(" ".join(TEXT.read_text().split()), verbose=False)
# Every step has the same rows, so the loss falls steeply, and by less if anything is lost.
batch = torch.tensor(tokens[: ROWS * TOKENS], device=device).view(ROWS, TOKENS)
dist.init_process_group(backend)
while True:
    try:
        if train(batch):
            break
    except allhands.Error as error:
        if not error.recoverable:
            raise
        allhands.torch.recover()
dist.destroy_process_group()
