"""Draws point-to-point messages for the ranks of one group, and matches them with receives."""

from dataclasses import dataclass

import numpy as np
import reference
from group import MAX_VALUE_BYTES, Group
from job import Check, exactly
from step import Array, Parts

# A send of up to this size never waits for its receive.
EAGER_BYTES = 64 << 10


@dataclass(eq=False)
class Message:
    source: int
    to: int
    tag: int
    data: Array
    is_value: bool = False

    def status(self, *more: int) -> Array:
        return np.array([self.source, self.tag, *more], np.uint64)


def draw_data(group: Group, nbytes: int) -> Array:
    element = group.rng.choice(group.way.elements)
    length = group.draw_length(element, nbytes)
    return reference.draw(group.numbers, element, length, None)


def send(group: Group, message: Message, is_awaited: bool) -> None:
    """A send is left running if it could otherwise wait for a receive that comes after it."""
    must_start = not is_awaited and message.data.nbytes > EAGER_BYTES
    call = "send_value" if message.is_value else "send"
    fields = {"peer": message.to, "tag": message.tag}
    fields |= {"start": True} if must_start else {}
    group.add(message.source, call, message.data, None, **fields)


def receive(
    group: Group,
    like: Message,
    pattern: tuple[int | None, int | None],
    check: Check | None = None,
    **fields: bool,
) -> None:
    """A receive of an array with a wildcard also gives its status, as does any receive of a value."""
    has_status = like.is_value or None in pattern
    check = check or exactly([like.data, like.status()] if has_status else [like.data])
    call = "receive_value" if like.is_value else "receive"
    shape = {"element": like.data.dtype.name, "lengths": [len(like.data)]}
    peer, tag = pattern
    group.add(like.to, call, None, check, peer=peer, tag=tag, **shape, **fields)


def first_of_its_sender(unreceived: list[Message]) -> Check:
    """For receives from any rank that several ranks' messages match, so any of them may come first."""

    def check(parts: Parts) -> str | None:
        source = int(np.frombuffer(parts[-1], np.uint64)[0])
        message = next((it for it in unreceived if it.source == source), None)
        if message is None:
            return f"it got one message too many from rank {source}"
        unreceived.remove(message)
        return exactly([message.data, message.status()])(parts)

    return check


def exchange(group: Group, sizes: list[int]) -> None:
    """A message of each size between any ranks, which are received in another order."""
    rng, is_torch = group.rng, group.way.name == "torch"
    # PyTorch has no wildcard for the tag, and its ranks cannot send to themselves.
    any_source, any_tag = rng.random() < 0.5, rng.random() < 0.4 and not is_torch
    routes = [
        (a, b) for a in group.ranks for b in group.ranks if a != b or not is_torch
    ]
    if not routes:
        return
    # Where senders race, all messages are alike, since the receiver must make room for any of them.
    is_race = any_source and (any_tag or rng.random() < 0.5)
    model, routes = draw_data(group, sizes[0]), rng.choices(routes, k=2 * group.size)
    messages = []
    for index, nbytes in enumerate(sizes):
        is_value = (
            not is_race and "send_value" in group.way.calls and rng.random() < 0.2
        )
        if is_race:
            data = reference.draw(group.numbers, model.dtype.name, len(model), None)
        elif is_value:
            data = reference.draw(
                group.numbers, "uint8", nbytes % MAX_VALUE_BYTES, None
            )
        else:
            data = draw_data(group, nbytes)
        tag = index if any_source and not is_race else rng.randrange(3)
        messages.append(Message(*rng.choice(routes), tag, data, is_value))

    receives_come_first = rng.random() < 0.5
    if not receives_come_first:
        for message in messages:
            send(group, message, is_awaited=False)
    unreceived = list(messages)
    races: dict[tuple[int, int | None], Check] = {}
    for drawn in rng.sample(messages, len(messages)):
        peer, wanted = (
            None if any_source else drawn.source,
            None if any_tag else drawn.tag,
        )
        matches = [
            it
            for it in unreceived
            if it.to == drawn.to
            and peer in (None, it.source)
            and wanted in (None, it.tag)
        ]
        message, check = matches[0], None
        unreceived.remove(message)
        may_probe = "probe" in group.way.calls and not receives_come_first
        if is_race:
            check = races.setdefault((drawn.to, wanted), first_of_its_sender(matches))
        elif may_probe and not message.is_value and rng.random() < 0.3:
            found = exactly([message.status(message.data.nbytes)])
            element = message.data.dtype.name
            fields = {"peer": peer, "tag": wanted, "element": element, "start": False}
            group.add(message.to, "probe", None, found, **fields)
        start = {"start": True} if receives_come_first else {}
        receive(group, message, (peer, wanted), check, **start)
    if receives_come_first:
        for message in messages:
            send(group, message, is_awaited=True)
    group.finish()


def shift(group: Group, nbytes: int) -> None:
    """Each rank sends to the next in the same call in which it receives from the one before."""
    if "send_receive" not in group.way.calls or group.size == 1:
        return
    model = draw_data(group, nbytes)
    element, length = model.dtype.name, len(model)
    data = [reference.draw(group.numbers, element, length, None) for _ in group.ranks]
    for rank in group.ranks:
        peers = {"peer": (rank + 1) % group.size, "source": (rank - 1) % group.size}
        fields = {"tag": 0, "lengths": [length], "start": False, **peers}
        group.add(rank, "send_receive", data[rank], exactly([data[rank - 1]]), **fields)
    group.finish()


def cancel(group: Group, nbytes: int) -> None:
    """A receive is cancelled, so the message that is sent later goes to a later receive."""
    if "cancel" not in group.way.calls:
        return
    source, to = group.rng.choices(group.ranks, k=2)
    message = Message(source, to, 7, draw_data(group, nbytes))
    is_cancelled = exactly([np.ones(1, np.uint8)])
    group.add(to, "cancel", None, is_cancelled, peer=source, tag=7, start=True)
    group.finish()
    send(group, message, is_awaited=False)
    receive(group, message, (source, 7))
    group.finish()


def flood(group: Group) -> None:
    """Sends more in small messages than a receiver keeps, before it receives any."""
    if "send" not in group.way.calls or group.size == 1:
        return
    source, to = group.rng.sample(group.ranks, 2)
    data = [
        reference.draw(group.numbers, "uint8", EAGER_BYTES, None) for _ in range(160)
    ]
    for part in data:
        group.add(source, "send", part, peer=to, tag=0, start=True)
    for rank in group.ranks:
        group.add(rank, "barrier", start=False)
    for part in data:
        receive(group, Message(source, to, 0, part), (source, 0))
