"""On 2 ranks: tensors on a GPU if there is one, and else on a stand-in."""

import os

import allhands.torch  # noqa: F401
import pytest
import torch
import torch.distributed as dist
from torch.testing._internal.distributed import fake_pg  # noqa: F401

rank = int(os.environ["RANK"])
if torch.cuda.is_available():
    device = torch.device("cuda", rank % torch.cuda.device_count())
    torch.cuda.set_device(device)
    torch.cuda.set_stream(torch.cuda.Stream())

    def late(values):
        """A tensor that gets its values only after the call has been made."""
        made, source = (
            torch.zeros(len(values), device=device),
            torch.tensor(values).to(device),
        )
        torch.cuda._sleep(100_000_000)
        return made.copy_(source)

    def read(tensor):
        with torch.cuda.Stream():
            return tensor.tolist()

else:
    import stand_in_device

    device = stand_in_device.DEVICE
    stand_in_device.install(pytest.MonkeyPatch())

    def late(values):
        made = stand_in_device.on_device(torch.zeros(len(values)))
        stand_in_device.enqueue(
            lambda: stand_in_device.values(made).copy_(torch.tensor(values))
        )
        return made

    def read(tensor):
        return stand_in_device.values(tensor).tolist()


dist.init_process_group("allhands")
for async_op in False, True:
    total, whole, copy = late([rank + 1.0, 10.0]), late([7.0, 7.0]), late([rank + 5.0])
    works = [
        dist.all_reduce(total, async_op=async_op),
        dist.all_gather_single(whole, late([rank + 1.0]), async_op=async_op),
        dist.broadcast(copy, 1, async_op=async_op),
    ]
    if async_op:
        results = [work.get_future().wait() for work in works]
        assert results[0][0] is total
    assert [*map(read, (total, whole, copy))] == [[3, 20], [1, 2], [6]]

sent = dist.isend(late([rank + 1.0]), 1 - rank)
dist.recv(inbox := late([0.0]), 1 - rank)
assert sent.wait() and read(inbox) == [2 - rank]
assert device.type == "cuda" or len(stand_in_device.pinned) == 10

# A call reads what an earlier one has written, though that had not begun when the later one was made.
for async_op in False, True:
    if rank == 0:
        dist.recv(torch.ones(1), 1)
    dist.all_reduce(total := late([rank + 1.0]), async_op=True)
    if rank == 1 and not async_op:
        dist.send(torch.ones(1), 0)
    work = dist.all_reduce(total, async_op=async_op)
    if rank == 1 and async_op:
        dist.send(torch.ones(1), 0)
    assert (not async_op or work.wait()) and read(total) == [6]

# A callback runs on the tensors' device. Rank 1 joins the call only once rank 0 has added its callback.
if rank == 1:
    dist.recv(torch.ones(1), 0)
summed = dist.all_reduce(late([1.0]), async_op=True).get_future()
index = summed.then(lambda _: torch.accelerator.current_device_index())
if rank == 0:
    dist.send(torch.ones(1), 1)
assert index.wait() == device.index or rank == 1

# NCCL needs a GPU for each rank. torch's fake backend takes calls and does nothing.
other = "nccl" if torch.cuda.device_count() >= 2 else "fake"
for pair in (
    f"cpu:allhands,{device.type}:{other}",
    f"{device.type}:{other},cpu:allhands",
):
    dist.destroy_process_group()
    # torch binds a group only to a real accelerator.
    bound = device if device.type == "cuda" else None
    dist.init_process_group(pair, device_id=bound)
    for group in dist.group.WORLD, dist.new_group():
        assert {it.type for it in group._device_types} == {"cpu", device.type}
        assert group._get_backend(device).name() == other
        # This is the backend that torch's C++ finds.
        registered = dist.ProcessGroup._get_backend(group, device)
        assert registered.name() == other
        # In PyTorch 2.13, only NCCL's backend shows its device.
        if other == "nccl" or torch.__version__ >= (2, 14):
            assert registered.bound_device_id == bound
        before = group._get_backend(
            torch.device("cpu")
        )._get_sequence_number_for_group()
        dist.all_reduce(on_host := torch.ones(1), group=group)
        dist.all_reduce(theirs := late([1.0]), group=group)
        dist.all_gather_object(ranks := [None, None], rank, group=group)
        assert (on_host, ranks) == (2, [0, 1])
        assert other == "fake" or theirs.item() == 2
        # The sum on the host, and the two calls that gather objects.
        calls = group._get_backend(torch.device("cpu"))._get_sequence_number_for_group()
        assert calls == before + 3
dist.destroy_process_group()
print("passed")
