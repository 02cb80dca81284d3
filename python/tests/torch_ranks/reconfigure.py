"""Under torchrun on 3 ranks: PyTorch's `_reconfigure`, which changes a group's members in place."""

import os

import allhands
import pytest
import torch
import torch.distributed as dist

slot = int(os.environ["RANK"])
dist.init_process_group("allhands", enable_reconfigure=True)
assert dist._supports_reconfigure()
with pytest.raises(allhands.JoinError, match="until it is reconfigured"):
    dist.barrier()
store = dist.group.WORLD.get_group_store()
store.set(f"handle {slot}", dist._get_reconfigure_handle())
handles = [store.get(f"handle {it}").decode() for it in range(3)]
with pytest.raises(allhands.InvalidInputError, match="include this rank's own"):
    dist._reconfigure(9, [handles[slot - 1]])

for uuid, slots in enumerate([[0, 1, 2], [2, 1], {0, 1, 2}]):
    if slot not in slots:
        with pytest.raises(allhands.AbortedError, match="was reconfigured"):
            dist.barrier()
        continue
    dist._reconfigure(uuid, type(slots)(handles[it] for it in slots)).wait()
    assert (dist.get_rank(), dist.get_world_size()) == (
        [*slots].index(slot),
        len(slots),
    )
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))
    model(torch.tensor([float(slot)])).backward()
    assert model.module.weight.grad == sum(slots) / len(slots)
print("passed")
