"""Which thread runs an async call of the PyTorch backend."""

import threading
from datetime import timedelta
from queue import SimpleQueue

import pytest
import torch
import torch.distributed as dist
from allhands.torch import _alarm, _queue
from support import PATIENCE
from torch.nn.parallel import DistributedDataParallel

HERE, BACKGROUND = threading.current_thread().name, "allhands"


@pytest.fixture(params=[_alarm.new_alarm, _alarm.PortableAlarm])
def member(request, monkeypatch):
    monkeypatch.setattr(_queue, "new_alarm", request.param)
    dist.init_process_group("allhands", store=dist.HashStore(), rank=0, world_size=1)
    yield dist.group.WORLD.member
    dist.destroy_process_group()


@pytest.fixture
def patient(monkeypatch):
    """The group's thread leaves every call to a waiter, unless the call is handed over."""
    monkeypatch.setattr(_queue, "_STAND_BY_SECONDS", 2 * PATIENCE)


class Threads(SimpleQueue):
    def note(self, *_):
        self.put(threading.current_thread().name)

    def next(self):
        return self.get(timeout=PATIENCE)


def test_a_waiter_runs_the_calls_up_to_its_own(patient, member):
    threads = Threads()
    works = [member.call(threads.note, True, [], []) for _ in range(3)]
    works[1].wait()
    assert [threads.next(), threads.next()] == [HERE] * 2 and threads.empty()
    member.leave()
    assert threads.next() == BACKGROUND


@pytest.mark.parametrize("rapid_seconds", [0, PATIENCE])
def test_a_call_that_nobody_waits_for_is_run(member, monkeypatch, rapid_seconds):
    monkeypatch.setattr(_queue, "_RAPID_SECONDS", rapid_seconds)
    threads = Threads()
    for _ in range(3):
        dist.all_reduce(torch.ones(1), async_op=True).wait()
        member.call(threads.note, True, [], [])
        assert threads.next() == BACKGROUND


def test_a_call_that_a_waiter_leaves_behind_is_run(member, monkeypatch):
    monkeypatch.setattr(_queue, "_RAPID_SECONDS", 0)
    threads = Threads()
    first = dist.all_reduce(torch.ones(1), async_op=True)
    member.call(threads.note, True, [], [])
    first.wait()
    assert threads.next() == BACKGROUND


@pytest.mark.parametrize(
    "ask",
    [
        lambda work: work.is_completed(),
        lambda work: work.wait(timedelta(seconds=PATIENCE)),
        lambda work: work.get_future(),
        lambda work: work.get_future_result(),
    ],
)
def test_a_caller_that_cannot_run_a_call_hands_it_over_at_once(patient, member, ask):
    threads = Threads()
    ask(member.call(threads.note, True, [], []))
    assert threads.next() == BACKGROUND


def test_a_plain_wait_runs_no_callback(patient, member):
    threads = Threads()
    member.queue.submit(lambda: None).then(threads.note)
    dist.all_reduce(torch.ones(1), async_op=True).wait()
    assert threads.next() == BACKGROUND


def backward_with(callback):
    def hook(_, bucket):
        def then(summed):
            callback()
            return summed.value()[0]

        return dist.all_reduce(bucket.buffer(), async_op=True).get_future().then(then)

    model = DistributedDataParallel(torch.nn.Linear(4, 4), init_sync=False)
    model.register_comm_hook(None, hook)
    model(torch.ones(4)).sum().backward()


def test_a_backward_pass_runs_its_last_call_and_the_callbacks(patient, member):
    threads = Threads()
    backward_with(threads.note)
    assert threads.next() == HERE


def test_ctrl_c_in_a_callbacks_call_comes_out_of_the_backward_pass(patient, member):
    def interrupted(*_):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        backward_with(lambda: member.call(interrupted, True, [], []))
