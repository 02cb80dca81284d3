"""torch's `monitored_barrier`: rank 0 waits for the other ranks, and names any that are late."""

import time
from contextlib import suppress
from datetime import timedelta

import torch

from .._errors import TimeoutError
from ._member import Member

# Messages, so that a rank which is stuck in a collective is only late. torch's tags are smaller.
_TAG = 1 << 32


def run(member: Member, timeout: timedelta) -> None:
    def nothing() -> torch.Tensor:
        return torch.empty(0, dtype=torch.uint8, device="cpu")

    if member.rank > 0:
        member.send(nothing(), 0, _TAG).wait()
        member.receive(nothing(), 0, _TAG).wait()
        return
    deadline = time.monotonic() + timeout.total_seconds()
    arrivals = {r: member.receive(nothing(), r, _TAG) for r in range(1, member.size)}
    late = []
    for rank, arrival in arrivals.items():
        with suppress(TimeoutError):
            arrival.wait(timedelta(seconds=max(deadline - time.monotonic(), 1e-6)))
            continue
        late.append(member.global_ranks[rank])
    if late:
        seconds = timeout.total_seconds()
        text = f"monitored_barrier was not reached within {seconds} s by ranks {late}"
        member.abort(text)
        raise TimeoutError(text, sorted(late))
    for work in [member.send(nothing(), rank, _TAG) for rank in arrivals]:
        work.wait()
