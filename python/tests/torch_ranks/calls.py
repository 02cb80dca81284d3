"""Under torchrun: makes each call on allhands and on Gloo, and compares the results."""

import itertools
from datetime import timedelta
from pathlib import Path

import allhands.torch
import pytest
import torch
import torch.distributed as dist
from torch._subclasses import FakeTensorMode
from torch.distributed import ReduceOp
from torch.distributed import _functional_collectives as functional
from torch.distributed import distributed_c10d as c10d
from torch.distributed.tensor import DTensor
from torch.testing import assert_close

dist.init_process_group("allhands")
gloo = dist.new_group(backend="gloo")
rank, size = dist.get_rank(), dist.get_world_size()
assert (dist.get_backend(), size) == ("allhands", 3)


def sample(*shape, dtype=torch.float32, seed=0):
    """Small whole numbers, whose sums and products are exact in any order."""
    random = torch.Generator().manual_seed(100 * seed + rank)
    return torch.randint(0, 4, shape, generator=random).to(dtype)


def samples(*shape):
    return [sample(*shape, seed=seed) for seed in range(size)]


def agree(function, make_arguments, **options):
    """Every argument must be left as Gloo leaves it, whether or not the call is async."""
    expected = make_arguments()
    function(*expected, group=gloo, **options)
    for async_op in False, True:
        actual = make_arguments()
        work = function(*actual, async_op=async_op, **options)
        if async_op:
            assert work.wait() and work.is_completed() and work.is_success()
        assert_close(actual, expected, rtol=0, atol=0)


def reductions():
    floats = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
    integers = [torch.uint8, torch.int8, torch.int32, torch.int64]
    arithmetic = [ReduceOp.SUM, ReduceOp.PRODUCT, ReduceOp.MIN, ReduceOp.MAX]
    for dtype, op in [
        *itertools.product(floats + integers, arithmetic),
        *itertools.product(integers, [ReduceOp.BAND, ReduceOp.BOR, ReduceOp.BXOR]),
        *itertools.product([torch.bool], arithmetic[1:]),
        (torch.complex64, ReduceOp.SUM),
        (torch.float32, ReduceOp.AVG),
    ]:
        agree(dist.all_reduce, lambda dtype=dtype: [sample(5, 7, dtype=dtype)], op=op)
    for shape in (), (0,), (1_000_001,):
        agree(dist.all_reduce, lambda shape=shape: [sample(*shape)])
    total, ours = sample(4), sample(4)
    dist.all_reduce(total, group=gloo)
    dist.reduce(ours, dst=1)
    assert_close(ours, total if rank == 1 else sample(4))
    agree(dist.reduce_scatter, lambda: [torch.zeros(4), samples(4)])
    agree(dist.reduce_scatter_single, lambda: [torch.zeros(2, 4), sample(6, 4)])
    part = torch.zeros(rank + 1)
    dist.reduce_scatter(part, [torch.full((r + 1,), r + 1.0) for r in range(size)])
    assert part.tolist() == [size * (rank + 1)] * (rank + 1)


def uneven_parts_must_be_alike():
    lengths = [1, 2, 3] if rank else [1, 3, 2]
    with pytest.raises(allhands.MismatchError, match=r"\[1, 3, 2\] on rank 0"):
        dist.reduce_scatter(torch.zeros(lengths[rank]), [*map(torch.ones, lengths)])


def moves():
    agree(dist.broadcast, lambda: [sample(3, 3)], src=2)
    agree(dist.all_gather, lambda: [samples(2, 3), sample(2, 3)])
    agree(dist.all_gather_single, lambda: [torch.zeros(6, 3), sample(2, 3)])
    agree(dist.gather, lambda: [sample(4), samples(4) if rank == 1 else []], dst=1)
    agree(dist.scatter, lambda: [sample(4), samples(4) if rank == 2 else []], src=2)
    agree(dist.all_to_all, lambda: [[*torch.zeros(3, 4)], samples(4)])
    agree(dist.all_to_all_single, lambda: [torch.zeros(6, 2), sample(6, 2)])
    agree(
        dist.all_to_all_single,
        lambda: [torch.zeros(3 * rank, 2), sample(3, 2), [rank] * 3, [0, 1, 2]],
    )
    agree(dist.barrier, list)
    dist.broadcast(eighths := torch.tensor([rank / 8]).to(torch.float8_e4m3fn), 2)
    assert eighths.item() == 0.25
    if hasattr(dist, "gather_single"):
        whole = torch.zeros(3) if rank == 1 else None
        dist.gather_single(torch.tensor([rank + 1.0]), whole, dst=1)
        assert rank != 1 or whole.tolist() == [1, 2, 3]


def lists_are_used_where_they_lie():
    def peak_mib():
        status = Path("/proc/self/status").read_text()
        return int(status.split("VmHWM:")[1].split()[0]) >> 10

    parts, others, one = (
        torch.ones(size, 6 << 20),
        torch.ones(size, 6 << 20),
        torch.ones(6 << 20),
    )
    parts, others = [*parts], [*others]
    Path("/proc/self/clear_refs").write_text("5")
    before = peak_mib()
    dist.all_gather(parts, one)
    dist.gather(one, parts if rank == 1 else None, dst=1)
    dist.scatter(one, parts if rank == 1 else None, src=1)
    dist.reduce_scatter(one, parts)
    dist.all_to_all(others, parts)
    dist.group.WORLD.allreduce_coalesced(parts).wait()
    dist.group.WORLD.allgather_coalesced([[it] for it in others], [one]).wait()
    # Half of one part.
    assert peak_mib() - before < 12
    assert (parts[2].min(), others[0].max()) == (3, 3)


def lists_that_overlap():
    rows = torch.zeros(size, 2)
    rows[rank] = rank + 1
    dist.all_gather([*rows], rows[rank])
    assert rows[:, 0].tolist() == [1, 2, 3]
    dist.reduce_scatter(rows[0], [*rows])
    assert rows[:, 1].tolist() == [3 * (rank + 1), 2, 3]
    dist.all_gather([last := torch.zeros(1)] * size, torch.ones(1) * rank)
    assert last == 2
    # A large input that is this rank's own part is not copied aside, but any other part is.
    for own in rank, (rank + 1) % size:
        whole = torch.zeros(size, 1 << 16)
        whole[own] = counting = torch.arange(1 << 16) + rank
        dist.all_gather_single(whole.view(-1), whole[own])
        assert whole.eq(counting - rank + torch.arange(size)[:, None]).all()
    columns = torch.zeros(2, size)
    dist.all_to_all([*columns.T], [torch.ones(2) * rank] * size)
    assert columns.tolist() == [[0, 1, 2]] * 2


def awkward_tensors():
    grid = torch.ones(4, 4)
    dist.all_reduce(grid[:, ::2])
    assert grid.tolist() == [[3, 1, 3, 1]] * 4

    # Ranks may lay the same tensor out differently.
    counting = torch.arange(6.0).view(2, 3)
    laid_out = counting.T.contiguous().T if rank else counting.clone()
    dist.all_reduce(laid_out)
    assert_close(laid_out, 3 * counting)

    with torch.inference_mode():
        inferred = torch.full((2, 2), float(rank))
    for tensor in inferred.T, torch.nn.Parameter(torch.full((2, 2), float(rank))):
        dist.all_reduce(tensor, ReduceOp.AVG, async_op=True).wait()
        assert tensor.tolist() == [[1, 1]] * 2

    whole = torch.full((3,), float(rank))
    dist.all_gather_single(whole, whole[rank : rank + 1])
    assert whole.tolist() == [0, 1, 2]
    assert whole.resize_(1000).numel() == 1000

    agree(dist.all_reduce, lambda: [sample(5, 3).to_sparse(1)])
    agree(dist.all_reduce, lambda: [(rank * sample(5, 3)).to_sparse()])
    diagonal = torch.eye(3, dtype=torch.complex64) * (1 + 2j)
    for is_inference in False, True:
        with torch.inference_mode(is_inference):
            own_row = (diagonal * (torch.arange(3) == rank)).to_sparse()
            dist.all_reduce(own_row)
            assert torch.equal(own_row.to_dense(), diagonal)
    with pytest.raises(allhands.UnsupportedError, match="sparse"):
        dist.group.WORLD.allreduce_coalesced([diagonal.to_sparse()])


def unaligned_tensors():
    def unaligned(tensor):
        memory = bytearray(tensor.nbytes + 1)
        return torch.frombuffer(memory, dtype=tensor.dtype, offset=1).copy_(tensor)

    for dtype in torch.float32, torch.bfloat16:

        def odd(length, dtype=dtype):
            return unaligned(sample(length, dtype=dtype))

        agree(dist.broadcast, lambda: [odd(5)], src=1)
        agree(dist.all_gather_single, lambda: [odd(6), odd(2)])
        agree(dist.all_to_all_single, lambda: [odd(6), odd(6)])
        dist.all_reduce(total := sample(5, dtype=dtype), group=gloo)
        dist.all_reduce(everywhere := odd(5))
        dist.reduce(at_root := odd(5), dst=1)
        assert everywhere.equal(total) and (rank != 1 or at_root.equal(total))
        sent = dist.isend(odd(5).fill_(rank), (rank + 1) % size)
        dist.recv(inbox := odd(5), (rank - 1) % size)
        assert sent.wait() and inbox.tolist() == [(rank - 1) % size] * 5


def kinds_of_float8_are_told_apart():
    kinds = [torch.float8_e4m3fn, torch.float8_e4m3fn, torch.float8_e5m2]
    ours = torch.tensor([rank + 1.0]).to(kinds[rank])
    for call in [
        lambda: dist.broadcast(ours, 0),
        lambda: dist.broadcast(src=0, tensor=ours),
        lambda: dist.all_gather_single(ours.new_empty(3), ours),
    ]:
        with pytest.raises(allhands.MismatchError, match="e4m3fn on rank 0 but .*e5m2"):
            call()
    if rank == 0:
        dist.send(ours, 1)
        dist.send(ours, 2)
    elif rank == 1:
        dist.recv(ours, 0)
    else:
        with pytest.raises(allhands.MismatchError, match="rank 0 sent .*e4m3fn"):
            dist.recv(ours, 0)
    assert ours.item() == [1, 1, 3][rank]


def objects():
    gathered = [None] * size
    dist.all_gather_object(gathered, "x" * rank)
    assert gathered == ["", "x", "xx"]
    shared = [{"from": rank}, rank]
    dist.broadcast_object_list(shared, src=1)
    assert shared == [{"from": 1}, 1]
    dist.gather_object(-rank, gathered if rank == 2 else None, dst=2)
    assert rank != 2 or gathered == [0, -1, -2]
    dist.scatter_object_list(shared, ["a", "bb", "ccc"], src=0)
    assert shared[0] == ["a", "bb", "ccc"][rank]
    if rank == 0:
        dist.send_object_list(["hello", 5], dst=1)
    elif rank == 1:
        dist.recv_object_list(shared, src=0)
        assert shared == ["hello", 5]


def messages():
    left, right = (rank - 1) % size, (rank + 1) % size
    inbox = torch.zeros(500_000, 2)
    swaps = [
        dist.P2POp(dist.isend, torch.full((500_000,), rank + 1.0), right),
        dist.P2POp(dist.irecv, inbox[:, 1], left),
    ]
    for work in dist.batch_isend_irecv(swaps):
        work.wait()
    assert inbox.unique(dim=0).tolist() == [[0, left + 1]]
    dist.send(torch.tensor(1), right, tag=1)
    dist.send(torch.tensor(2), right, tag=2)
    for tag in 2, 1:
        assert (
            dist.recv(value := torch.tensor(0), left, tag=tag) == left and value == tag
        )


def messages_from_any_rank():
    pair = dist.new_group([1, 2])
    if rank > 0:
        dist.send(torch.full((50_000 * rank,), rank), 0, tag=rank)
    else:
        for sender in 2, 1:
            inbox = torch.zeros(50_000 * sender, 2, dtype=torch.int64)[:, 0]
            assert dist.recv(inbox, tag=sender) == sender and inbox.eq(sender).all()
    if rank == 2:
        dist.send(torch.ones(1), 1, group=pair)
    elif rank == 1:
        assert dist.recv(torch.zeros(1), group=pair) == 2


def every_tensor_that_is_written_counts_as_changed():
    def others(*shape):
        return [sample(*shape), sample(*shape)]

    left, right = (rank - 1) % size, (rank + 1) % size

    def swap(tensor, source, async_op):
        sent = dist.isend(sample(3), right)
        dist.irecv(tensor, source).wait()
        sent.wait()

    writers = {
        "all_reduce": dist.all_reduce,
        "reduce": lambda it, **how: dist.reduce(it, 0, **how),
        "broadcast": lambda it, **how: dist.broadcast(it, 0, **how),
        "all_gather": lambda it, **how: dist.all_gather(
            [it, *others(3)], sample(3), **how
        ),
        "all_gather_single": lambda it, **how: dist.all_gather_single(
            it, sample(1), **how
        ),
        "gather": lambda it, **how: dist.gather(
            sample(3), None if rank else [it, *others(3)], 0, **how
        ),
        "scatter": lambda it, **how: dist.scatter(
            it, None if rank else samples(3), 0, **how
        ),
        "reduce_scatter": lambda it, **how: dist.reduce_scatter(it, samples(3), **how),
        "reduce_scatter_single": lambda it, **how: dist.reduce_scatter_single(
            it, sample(9), **how
        ),
        "all_to_all": lambda it, **how: dist.all_to_all(
            [it, *others(3)], samples(3), **how
        ),
        "all_to_all_single": lambda it, **how: dist.all_to_all_single(
            it, sample(3), **how
        ),
        "recv": lambda it, **how: swap(it, left, **how),
        "recv from any": lambda it, **how: swap(it, None, **how),
    }
    only_read = ["broadcast"] if rank == 0 else ["reduce", "gather"]
    for name, async_op in itertools.product(writers, (False, True)):
        weight, saved = torch.ones(3, requires_grad=True), sample(3)
        loss = (weight * saved).sum()
        if work := writers[name](saved, async_op=async_op):
            work.wait()
        if name in only_read:
            loss.backward()
            assert_close(weight.grad, sample(3))
        else:
            with pytest.raises(RuntimeError, match="modified by an inplace operation"):
                loss.backward()


def under_inference_mode():
    with torch.inference_mode():
        agree(dist.all_reduce, lambda: [sample(5, 3).to_sparse(1)])
        agree(dist.all_reduce, lambda: [sample(5, 3).T], op=ReduceOp.AVG)
        moves()


def uneven_all_gather():
    for async_op in False, True:
        parts = [torch.zeros(r, 2) for r in range(size)]
        if work := dist.all_gather(
            parts, torch.full((rank, 2), rank + 0.5), async_op=async_op
        ):
            work.wait()
        assert_close(parts, [torch.full((r, 2), r + 0.5) for r in range(size)])


def subclasses():
    class Noisy(torch.Tensor):
        pass

    pending = functional.all_reduce(torch.ones(2), "sum", dist.group.WORLD)
    assert isinstance(pending, functional.AsyncCollectiveTensor)
    for tensor, total in (pending, 9), (torch.ones(2).as_subclass(Noisy), 3):
        version = tensor._version
        dist.all_reduce(tensor)
        assert tensor.tolist() == [total] * 2 and tensor._version > version

    mesh = dist.init_device_mesh("cpu", (size,))
    with FakeTensorMode():
        fake = torch.ones(2, device="cuda")
    for tensor in [DTensor.from_local(torch.ones(2), mesh), fake] if rank == 1 else []:
        for call in dist.all_reduce, lambda it: dist.isend(it, 0):
            with pytest.raises(allhands.InvalidInputError, match=type(tensor).__name__):
                call(tensor)
    agree(dist.all_reduce, lambda: [sample(2)])


def profiler():
    with torch.profiler.profile(record_shapes=True) as profile:
        dist.all_reduce(sample(2, 3))
        dist.all_gather_single(torch.zeros(6), sample(2), async_op=True).wait()
        sent = dist.isend(sample(4), (rank + 1) % size)
        dist.recv(torch.zeros(4), (rank - 1) % size)
        sent.wait()
    events = [it for it in profile.events() if it.name.startswith("allhands:")]
    assert [(it.name, it.input_shapes) for it in events] == [
        ("allhands:all_reduce", [[2, 3]]),
        ("allhands:all_gather", [[2]]),
        ("allhands:send", [[4]]),
        ("allhands:recv", [[4]]),
    ]


def sequence_numbers():
    before = dist.group.WORLD._get_sequence_number_for_group()
    dist.all_reduce(sample(1), ReduceOp.AVG)
    dist.barrier()
    assert dist.group.WORLD._get_sequence_number_for_group() == before + 2


def timeouts():
    brief = timedelta(seconds=0.3)
    for shorten in [
        lambda group: group.set_timeout(brief),
        lambda group: getattr(dist, "set_timeout", c10d._set_pg_timeout)(brief, group),
    ]:
        group = dist.new_group()
        if rank == 1:
            shorten(group)
            with pytest.raises(allhands.TimeoutError) as caught:
                dist.all_reduce(sample(1), group=group)
            assert caught.value.ranks == [0, 2]
        dist.barrier()

    total = torch.ones(1)
    if rank == 0:
        work = dist.group.WORLD.allreduce(total, ReduceOp.SUM, timeout=brief)
        with pytest.raises(allhands.TimeoutError, match="and goes on"):
            work.wait()
    dist.barrier(gloo)
    if rank > 0:
        dist.all_reduce(total)
    dist.barrier(timeout=timedelta(minutes=1))
    assert total == 3


def monitored_barrier():
    dist.monitored_barrier()
    pair = dist.new_group([1, 2])
    if rank == 1:
        with pytest.raises(allhands.TimeoutError, match="monitored_barrier") as caught:
            dist.monitored_barrier(pair, timedelta(seconds=0.1))
        assert caught.value.ranks == [2]
    elif rank == 2:
        with pytest.raises(allhands.AbortedError, match=r"by ranks \[2\]"):
            dist.all_reduce(sample(1), group=pair)


def async_work():
    # Rank 0 holds back, so the others' calls cannot have finished.
    if rank == 0:
        dist.barrier(gloo)
    tensors = [torch.full((1000,), float(number)) for number in range(20)]
    works = [dist.all_reduce(tensor, async_op=True) for tensor in tensors]

    def again(future):
        nested = dist.all_reduce(future.value()[0].clone(), async_op=True)
        return nested.get_future().wait()[0][0]

    chained = works[-1].get_future().then(again)
    if rank != 0:
        assert not works[0].is_completed()
        with pytest.raises(allhands.TimeoutError):
            works[0].wait(timedelta(milliseconds=10))
        dist.barrier(gloo)
    assert chained.wait() == 19 * 9
    assert [tensor[0] for tensor in tensors] == list(range(0, 60, 3))

    # A blocking call keeps its place behind async ones.
    for _ in range(200):
        value = torch.ones(1)
        dist.all_reduce(value, async_op=True)
        dist.all_reduce(value)
        assert value == 9


def memory_in_use_cannot_be_resized():
    def assert_fixed(tensor):
        for length in 0, 1 << 20:
            with pytest.raises(RuntimeError, match="not resizable"):
                tensor.untyped_storage().resize_(length)

    # Rank 0 holds back each call, so the others' cannot have finished.
    halves, whole, inbox = torch.ones(2, 50), torch.zeros(150), torch.zeros(1)
    forgotten = torch.zeros(1)
    if rank == 0:
        dist.barrier(gloo)
        dist.all_reduce(halves[0])
        dist.barrier(gloo)
        dist.all_gather_single(whole, halves[1])
        for other in 1, 2:
            dist.send(torch.ones(1), other, tag=1)
            dist.send(torch.ones(1), other)
    else:
        dist.irecv(forgotten, 0, tag=1)
        first = dist.all_reduce(halves[0], async_op=True)
        second = dist.all_gather_single(whole, halves[1], async_op=True)
        received = dist.irecv(inbox, 0)
        dist.barrier(gloo)
        first.wait()
        for tensor in halves, whole, inbox, forgotten:
            assert_fixed(tensor)
        dist.barrier(gloo)
        assert second.wait() and received.wait() and inbox == 1
    assert halves.tolist() == [[3] * 50, [1] * 50] and whole.eq(1).all()
    for tensor in halves, whole, inbox:
        tensor.untyped_storage().resize_(0)


def callbacks():
    """Rank 0's callback runs with a later call queued, and the others' do not."""
    first, nested, later = torch.zeros(1), torch.ones(1), torch.full((1,), 10.0)
    if rank != 0:
        dist.barrier(gloo)
    future = dist.all_reduce(first, async_op=True).get_future()
    future = future.then(lambda _: dist.all_reduce(nested, async_op=True).wait())
    if rank != 0:
        future.wait()
    work = dist.all_reduce(later, async_op=True)
    if rank == 0:
        dist.barrier(gloo)
    work.wait()
    assert (nested, later) == (3, 30)

    # A work is complete before its future's callbacks run, so they may wait for it.
    if rank == 0:
        dist.barrier(gloo)
    work = dist.all_reduce(later, async_op=True)
    waited = work.get_future().then(lambda _: work.is_completed() and work.wait())
    if rank != 0:
        dist.barrier(gloo)
    assert waited.wait()


def future_results():
    success, timeout, failure = range(3)
    summed = dist.all_reduce(sample(1), async_op=True)
    assert summed.get_future_result().wait() == success
    sent = dist.isend(sample(1), (rank + 1) % size)
    received = dist.irecv(sample(1), (rank - 1) % size)
    results = [it.get_future_result() for it in (sent, received)]
    assert sent.wait() and received.wait()
    assert [it.wait() for it in results] == [success] * 2

    mismatched = dist.all_reduce(
        sample(1 + rank), group=dist.new_group(), async_op=True
    )
    assert mismatched.get_future_result().wait() == failure
    group = dist.new_group()
    if rank == 1:
        group.set_timeout(timedelta(seconds=0.1))
        alone = dist.all_reduce(sample(1), group=group, async_op=True)
        assert alone.get_future_result().wait() == timeout
    dist.barrier()

    # Only C++ still refers to this work.
    boxed = dist.all_reduce(total := torch.ones(1), async_op=True).boxed()
    assert dist.Work.unbox(boxed).wait() and total == 3


def sub_groups():
    for members in [0, 1], [1, 2], [2]:
        group = dist.new_group(members)
        if rank in members:
            dist.all_reduce(total := torch.tensor(rank), group=group)
            dist.broadcast(last := torch.tensor(rank), members[-1], group=group)
            assert (total, last) == (sum(members), members[-1])
        dist.destroy_process_group(group)


def through_cpp():
    world, ops = dist.group.WORLD, torch.ops._c10d_functional
    for call in [
        lambda group: functional.all_reduce(sample(6), "sum", group),
        lambda group: functional.all_reduce_coalesced(samples(2), "max", group),
        lambda group: functional.all_gather_single(sample(6), 0, group),
        lambda group: functional.reduce_scatter_single(sample(6), "sum", 0, group),
        lambda group: functional.all_to_all_single(sample(6), None, None, group),
        lambda group: functional.broadcast(sample(6), 1, group),
        lambda group: functional.all_gather_single_coalesced(samples(2), group),
        lambda group: ops.wait_tensor(
            ops.all_gather_into_tensor_out(
                sample(2), size, group.group_name, out=torch.zeros(6)
            )
        ),
        lambda group: ops.wait_tensor(
            ops.reduce_scatter_tensor_out(
                sample(6), "sum", size, group.group_name, out=torch.zeros(2)
            )
        ),
    ]:
        assert [it.tolist() for it in call(world)] == [it.tolist() for it in call(gloo)]

    if torch.__version__ >= (2, 14):
        world._get_backend(torch.device("cpu")).allreduce(
            [total := torch.ones(1)]
        ).wait()
        assert total == 3
    if torch.__version__ >= (2, 15):
        op = dist.ReduceOp(ReduceOp.SUM).boxed()
        _, work = torch.ops.c10d.allreduce_([total], world.boxed(), op, None)
        dist.Work.unbox(work).wait()
        assert total == 9


for check in (
    reductions,
    uneven_parts_must_be_alike,
    moves,
    lists_are_used_where_they_lie,
    lists_that_overlap,
    awkward_tensors,
    unaligned_tensors,
    kinds_of_float8_are_told_apart,
    objects,
    messages,
    messages_from_any_rank,
    every_tensor_that_is_written_counts_as_changed,
    under_inference_mode,
    uneven_all_gather,
    subclasses,
    profiler,
    sequence_numbers,
    timeouts,
    monitored_barrier,
    async_work,
    memory_in_use_cannot_be_resized,
    callbacks,
    future_results,
    sub_groups,
    through_cpp,
):
    check()

# Work that is held and never waited for must not keep a rank from leaving.
held = dist.irecv(torch.zeros(1), (rank + 1) % size)
dist.destroy_process_group()
# The store still has the first group's keys.
dist.init_process_group("allhands")
dist.all_reduce(count := torch.ones(1))
print(f"{count.item():.0f} ranks passed\n", end="")
