"""On 3 ranks, which may share a GPU: a mixed group that is bound to a device, and its sub-groups."""

import os

rank = int(os.environ["RANK"])
# NCCL refuses two ranks on one GPU, unless they pass for hosts of their own.
os.environ.update(
    NCCL_HOSTID=f"host-{rank}", NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1"
)

import allhands.torch  # noqa: F401
import torch
import torch.distributed as dist

device = torch.device("cuda", rank % torch.cuda.device_count())
torch.cuda.set_device(device)
for pair in "cpu:allhands,cuda:nccl", "cuda:nccl,cpu:allhands":
    dist.init_process_group(pair, device_id=device)
    mesh = dist.init_device_mesh("cuda", (1, 3))
    for group in dist.group.WORLD, dist.new_group([1, 2]), mesh.get_group(1):
        if group == dist.GroupMember.NON_GROUP_MEMBER:
            continue
        assert group._get_backend(device).bound_device_id == device
        for place in "cpu", device:
            dist.all_reduce(total := torch.ones(1, device=place), group=group)
            assert total == group.size()
        dist.barrier(group)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1).to(device))
    model(torch.tensor([float(rank)], device=device)).backward()
    assert model.module.weight.grad == 1
    dist.destroy_process_group()
print("passed")
