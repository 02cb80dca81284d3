"""On 2 ranks, which may share a GPU: what staging must get right about CUDA's streams and memory."""

import allhands.torch
import pytest
import torch
import torch.distributed as dist

dist.init_process_group("allhands")
rank = dist.get_rank()
device = torch.device("cuda", torch.cuda.device_count() - 1)
torch.cuda.set_device(device)
ABOUT_A_SECOND = 2_000_000_000


def inputs_are_kept_alive():
    """An input belongs to one stream, and is read in the order of another that is far behind."""
    ours, whole = (
        torch.full((1 << 20,), rank + 1.0, device=device),
        torch.zeros(2 << 20),
    )
    torch.cuda.synchronize()
    with torch.cuda.Stream():
        torch.cuda._sleep(ABOUT_A_SECOND // 4)
        work = dist.all_gather_single(whole, ours, async_op=True)
    del ours
    torch.full((1 << 20,), -1.0, device=device)
    work.wait()
    assert whole.view(2, -1).unique(dim=1).tolist() == [[1], [2]]


def no_stream_of_the_users_holds_up_a_call():
    """Work that the user queues after the call must still be running when it has ended."""
    pool = [torch.cuda.Stream(priority=it) for it in (0, -1) for _ in range(32)]
    total = torch.ones(1 << 20, device=device)
    dist.all_reduce(total)
    for busy in [torch.cuda.default_stream()], pool:
        torch.cuda.synchronize()
        if rank == 0:
            dist.recv(torch.ones(1), 1)
        work = dist.all_reduce(total, async_op=True)
        if rank == 1:
            with busy[0]:
                torch.cuda._sleep(5 * ABOUT_A_SECOND)
            ended = busy[0].record_event()
            for stream in busy[1:]:
                stream.wait_event(ended)
            dist.send(torch.ones(1), 0)
        work.wait()
        assert rank == 0 or not ended.query()
    assert total.eq(8).all()


def sparse_results_outlast_later_calls():
    dense = torch.ones(1 << 16, device=device)
    dist.all_reduce(entries := dense.to_sparse())
    torch.cuda._sleep(ABOUT_A_SECOND // 4)
    total = entries._values().sum()
    with torch.cuda.Stream():
        del entries
        for _ in range(3):
            dist.all_reduce(torch.full((1 << 16,), 5.0, device=device).to_sparse())
    assert total == 2 << 16


def freed_memory_is_not_touched():
    """Rank 0 frees its tensor while the call is queued behind one that rank 1 holds back."""
    group, total = dist.new_group(), torch.ones(1 << 20, device=device)
    if rank == 1:
        dist.barrier()
    dist.barrier(group, async_op=True)
    work = dist.all_reduce(total, group=group, async_op=True)
    if rank == 0:
        total.untyped_storage().resize_(0)
        with pytest.raises(allhands.InvalidInputError, match="memory is missing"):
            dist.send(total, 1)
        dist.barrier()
    with pytest.raises(allhands.InvalidInputError, match="memory is missing"):
        work.wait()
    torch.cuda.synchronize()


def only_our_gpu_has_a_context():
    dist.all_reduce(torch.ones(1, device=device), async_op=True).get_future().wait()
    assert not any(map(torch._C._cuda_hasPrimaryContext, range(device.index)))


inputs_are_kept_alive()
no_stream_of_the_users_holds_up_a_call()
sparse_results_outlast_later_calls()
freed_memory_is_not_touched()
only_our_gpu_has_a_context()
dist.destroy_process_group()
print("passed")
