"""One rank of a generated job, through the Python package."""

import operator
from typing import Any

import allhands
import numpy as np
from interpreter import Finish, given, interpret, is_written, room
from reference import ON_VALUES, REDUCTIONS, cut
from step import Step, words

groups = [allhands.join()]


def as_parts(result: Any) -> list[Any]:
    return [] if result is None else result if isinstance(result, list) else [result]


def collective(comm: allhands.Communicator, step: Step) -> Finish:
    name, keywords = step.call, dict[str, Any]()
    arguments: list[Any] = [given(step, is_written(step, comm.rank))]
    is_reducing_root = name == "reduce" and comm.rank == step.root
    if name == "barrier":
        arguments = []
    elif name == "all_reduce_compressed":
        compression: Any = step.compression
        name, keywords["compression"] = "all_reduce", allhands.Compressor(compression)
    elif name == "all_gather" and step.other_form:
        keywords["out"] = room(step, *step.lengths)
    elif name == "reduce_scatter" and step.other_form:
        own_part = np.array_split(arguments[0], comm.world_size)[comm.rank]
        keywords["out"] = room(step, len(own_part))
    elif (name in ("all_reduce", "all_to_all") or is_reducing_root) and step.other_form:
        arguments, keywords["out"] = [given(step)], room(step, len(arguments[0]))
    elif name == "scatter_value":
        arguments = [[part.tobytes() for part in cut(arguments[0], step.counts)]]
    elif name in ON_VALUES:
        arguments = [arguments[0].tobytes()]
    if name in REDUCTIONS:
        keywords["op"] = step.op
    if name in ("scatter_v", "all_to_all_v"):
        keywords["counts"] = step.counts
    if name == "reduce" or name.startswith(("broadcast", "gather", "scatter")):
        keywords["root"] = step.root
    if name == "all_reduce_value":
        keywords["merge"] = operator.add
    if step.start:
        pending = getattr(comm, f"start_{name}")(*arguments, **keywords)
        return lambda: as_parts(pending.result())
    result = getattr(comm, name)(*arguments, **keywords)
    return lambda: as_parts(result)


def send(comm: allhands.Communicator, step: Step) -> Finish:
    data = given(step).tobytes() if step.call == "send_value" else given(step)
    method = getattr(comm, f"start_{step.call}" if step.start else step.call)
    transfer = method(data, step.peer, step.tag)

    def finish() -> list[Any]:
        if step.start:
            transfer.wait()
        return []

    return finish


def receive(comm: allhands.Communicator, step: Step) -> Finish:
    source = allhands.ANY_SOURCE if step.peer is None else step.peer
    tag = allhands.ANY_TAG if step.tag is None else step.tag
    has_status = step.call == "receive_value" or None in (step.peer, step.tag)
    status = allhands.MessageStatus() if has_status else None
    result: Any = room(step, sum(step.lengths))
    pending: Any = None
    match step.call, step.start:
        case "probe", _:
            found = comm.probe(source, tag)
            return lambda: [words(found.source, found.tag, found.nbytes)]
        case "cancel", _:
            is_cancelled = comm.start_receive(result, source, tag).cancel()
            return lambda: [bytes([is_cancelled])]
        case "receive_value", True:
            pending = comm.start_receive_value(source, tag, status=status)
        case "receive_value", False:
            result = comm.receive_value(source, tag, status=status)
        case "receive", True:
            pending = comm.start_receive(result, source, tag, status=status)
        case _ if step.other_form:
            result = comm.receive_array(step.element, source, tag, status=status)
        case _:
            comm.receive(result, source, tag, status=status)

    def finish() -> list[Any]:
        if pending:
            pending.wait()
        message = pending.result() if isinstance(pending, allhands.Pending) else result
        return [message, words(status.source, status.tag)] if status else [message]

    return finish


def begin(step: Step) -> Finish:
    comm = groups[-1]
    match step.call:
        case "split" | "duplicate":
            if step.color is None or step.key is None:
                groups.append(sub_group := comm.duplicate())
            else:
                groups.append(sub_group := comm.split(step.color, step.key))
            return lambda: [words(sub_group.rank, sub_group.world_size)]
        case "close":
            groups.pop().close()
            return list
        case "send" | "send_value":
            return send(comm, step)
        case "receive" | "receive_value" | "probe" | "cancel":
            return receive(comm, step)
        case "send_receive":
            output = room(step, *step.lengths)
            comm.send_receive(given(step), step.peer, output, step.source)
            return lambda: [output]
    return collective(comm, step)


interpret(begin)
