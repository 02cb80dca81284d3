"""`renumbered.py FOLDER CHECK...`, on 2 ranks with a restart: rank 0 dies, so that rank 1 becomes rank 0.

Each check fills a cache of PyTorch's before that, and must still be right afterwards.
"""

import gc
import os
import signal
import sys
from concurrent.futures import ThreadPoolExecutor

folder, *names = sys.argv[1:]
os.environ["TORCHINDUCTOR_CACHE_DIR"] = f"{folder}/compiled-{os.environ['RANK']}"

import allhands.torch
import torch
import torch.distributed as dist
from torch.distributed import checkpoint
from torch.distributed.checkpoint import DefaultSavePlanner
from torch.distributed.checkpoint.state_dict_saver import AsyncCheckpointerType
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
VALUES = [0.0, 1.0, 2.0, 3.0, 4.0]
# Some caches belong to a thread, such as the one that runs a backward pass for a GPU.
other_thread = ThreadPoolExecutor(1)


def mesh():
    return dist.init_device_mesh(DEVICE, (2,))


def sharded():
    return distribute_tensor(torch.tensor(VALUES), mesh(), [Shard(0)])


def loaded(name):
    state = {"values": torch.zeros(5)}
    checkpoint.load(state, checkpoint_id=f"{folder}/{name}")
    return state["values"].tolist()


def fsdp2(stage):
    layer = torch.nn.Linear(1, 5, bias=False)
    layer.weight.data = torch.tensor(VALUES).view(5, 1) * (stage == "before")
    state = fully_shard(layer, mesh=mesh()).state_dict()
    if stage == "before":
        checkpoint.save(state, checkpoint_id=f"{folder}/weights")
    checkpoint.load(state, checkpoint_id=f"{folder}/weights")
    layer.load_state_dict(state)
    assert layer(torch.ones(1, 1, device=DEVICE))[0].tolist() == VALUES


def shardings_on_another_thread(_):
    doubled = other_thread.submit(torch.mul, sharded(), 2).result()
    assert doubled.device_mesh.get_coordinate()[0] == dist.get_rank()
    assert (doubled.full_tensor() / 2).tolist() == VALUES


def random_numbers(_):
    """The ranks share rank 0's seed by a broadcast when they first draw. It needs a GPU."""
    drawn = dist.tensor.rand(4, device_mesh=mesh()).to_local().tolist()
    dist.all_gather_object(everyones := [None, None], drawn)
    assert everyones == [drawn, drawn]


def cached_save_plans(stage):
    planner = DefaultSavePlanner(enable_plan_caching=True)
    state = {"values": torch.tensor(VALUES)}
    checkpoint.save(state, checkpoint_id=f"{folder}/plan-{stage}", planner=planner)
    assert loaded(f"plan-{stage}") == VALUES


@torch.compile(backend="eager", fullgraph=True)
def plus_rank(tensor):
    return tensor + dist.get_rank()


def compiled_constants(_):
    assert plus_rank(torch.zeros(1)) == dist.get_rank()


def compilers_group(_):
    dist.barrier(torch._dynamo.distributed.get_guard_pg())


def graphs_on_disk(_):
    torch._inductor.config.cpp.vec_isa_ok = False

    @torch.compile(fullgraph=True)
    def own_part(whole):
        return whole.redistribute(placements=[Shard(0)]).to_local()

    whole = distribute_tensor(torch.tensor(VALUES[:4]), mesh(), [Replicate()])
    assert own_part(whole).tolist() == VALUES[2 * dist.get_rank() :][:2]


def saving_process(stage):
    checkpoint.async_save(
        {"values": sharded()},
        checkpoint_id=f"{folder}/process-{stage}",
        async_checkpointer_type=AsyncCheckpointerType.PROCESS,
    ).result()
    assert loaded(f"process-{stage}") == VALUES


def main():
    checks = [globals()[name] for name in names]
    if DEVICE == "cuda":
        torch.cuda.set_device(0)
    dist.init_process_group("allhands")
    if os.environ.get("ALLHANDS_RESTART_COUNT", "0") == "0":
        for check in checks:
            check("before")
        gc.freeze()
        try:
            dist.barrier()
            if dist.get_rank() == 0:
                os.kill(os.getpid(), signal.SIGKILL)
            dist.barrier()
        except allhands.Error:
            allhands.torch.recover()
    assert dist.get_rank() == 1 - int(os.environ["RANK"])
    for check in checks:
        check("after")
    dist.destroy_process_group()
    print("passed")


if __name__ == "__main__":
    main()
