"""One rank of a generated job, through the C library, whose path is the third argument.

C refuses a pointer that is not aligned for its type, and has no strides. So here a step of either layout
works in place where it can, and leaves gaps between the parts of a buffer.
"""

import ctypes
import sys
from ctypes import byref, c_int, c_size_t, c_uint64, c_void_p
from dataclasses import replace
from typing import Any

import numpy as np
from interpreter import Finish, given, interpret, is_written, room
from reference import FLOATS, INTEGERS, OPERATORS, cut
from step import Array, Step, words

# The constants of allhands.h. A compiled program holds these numbers too, so they must not change.
DATATYPES = {name: 100 + index for index, name in enumerate([*INTEGERS, *FLOATS])}
OPS = {name: 200 + index for index, name in enumerate(OPERATORS)}
COMPRESSIONS = {"bf16": 300, "int8": 301, "int4": 302}
ANY_SOURCE, ANY_TAG = -1000, 2**64 - 1

library = ctypes.CDLL(sys.argv[3])
library.allhands_last_error_message.restype = ctypes.c_char_p


class Status(ctypes.Structure):
    _fields_ = (("source", c_int), ("tag", c_uint64), ("count", c_size_t))


def call(name: str, *arguments: Any) -> None:
    """An array is passed as its address, and a list as an array of `size_t`."""

    def convert(it: Any) -> Any:
        if isinstance(it, list):
            return (c_size_t * len(it))(*it)
        return c_void_p(it.ctypes.data) if isinstance(it, np.ndarray) else it

    if getattr(library, f"allhands_{name}")(*map(convert, arguments)):
        raise RuntimeError(library.allhands_last_error_message().decode())


def ask(name: str, comm: c_void_p) -> int:
    call(name, comm, byref(answer := c_int()))
    return answer.value


def spread(step: Step, counts: list[int], gap: int) -> tuple[Array, Any, list[Array]]:
    """A buffer, the displacements of its parts, and those parts."""
    buffer = room(step, sum(counts) + gap * len(counts))
    parts = cut(buffer, [length for count in counts for length in (gap, count)])[1::2]
    starts = [sum(counts[:rank]) + gap * (rank + 1) for rank in range(len(counts))]
    return buffer, starts if gap else None, parts if counts else []


def collective(comm: c_void_p, step: Step, is_odd: bool) -> list[Array]:
    rank, size, root = ask("comm_rank", comm), ask("comm_size", comm), step.root
    kind, op = DATATYPES[step.element], OPS[step.op]
    reduces_in_place = is_odd and step.call != "reduce_scatter"
    must_write = reduces_in_place or step.call in ("broadcast", "all_reduce_compressed")
    data = given(step, must_write and is_written(step, rank))
    output, displs, parts = spread(
        step, step.lengths, 3 * (is_odd and step.call.endswith("_v"))
    )
    count, share = c_size_t(len(data)), c_size_t(sum(step.lengths))
    if reduces_in_place and is_written(step, rank):
        output, parts = data, [data]
    sdispls = None
    if is_odd and step.call.endswith("_v") and step.counts:
        sent = cut(data, step.counts)
        data, sdispls, places = spread(step, step.counts, 2)
        for place, part in zip(places, sent, strict=True):
            place[:] = part
    match step.call:
        case "all_reduce" | "scan" | "exclusive_scan":
            name = step.call.replace("exclusive_", "ex")
            call(name, data, output, count, kind, op, comm)
        case "all_reduce_compressed":
            residual, lossy = np.zeros_like(data), COMPRESSIONS[step.compression]
            call(step.call, data, residual, count, lossy, comm)
            return [data]
        case "reduce":
            call(step.call, data, output, count, kind, op, root, comm)
            return parts if rank == root else [data]
        case "reduce_scatter":
            call(step.call, data, output, share, kind, op, comm)
        case "broadcast":
            call(step.call, data, count, kind, root, comm)
            return [data]
        case "all_gather":
            if is_odd:
                own_part = output[rank * len(data) :][: len(data)]
                own_part[:], data = data, own_part
            call(step.call, data, output, count, kind, comm)
        case "all_gather_v":
            call(step.call, data, count, output, step.lengths, displs, kind, comm)
        case "gather":
            call(step.call, data, output, count, kind, root, comm)
        case "gather_v":
            call(step.call, data, count, output, step.lengths, displs, kind, root, comm)
        case "scatter":
            call(step.call, data, output, share, kind, root, comm)
        case "scatter_v":
            call(
                step.call, data, step.counts, sdispls, parts[0], share, kind, root, comm
            )
        case "all_to_all":
            call(step.call, data, output, c_size_t(len(data) // size), kind, comm)
        case "all_to_all_v":
            received = output, step.lengths, displs
            call(step.call, data, step.counts, sdispls, *received, kind, comm)
        case _:
            call(step.call, comm)
    return parts


def message(comm: c_void_p, step: Step) -> Finish:
    # A receive may have more room than its message needs.
    data, output = given(step), room(step, sum(step.lengths) + step.other_form)
    peer = ANY_SOURCE if step.peer is None else step.peer
    tag, kind = (
        c_uint64(ANY_TAG if step.tag is None else step.tag),
        DATATYPES[step.element],
    )
    sent, received = [(it, c_size_t(len(it)), kind) for it in (data, output)]
    request, status = c_void_p(), Status()
    match step.call, step.start:
        case "send", True:
            call("isend", *sent, peer, tag, comm, byref(request))
        case "send", False:
            call("send", *sent, peer, tag, comm)
        case "receive", True:
            call("irecv", *received, peer, tag, comm, byref(request))
        case "receive", False:
            call("recv", *received, peer, tag, comm, byref(status))
        case "probe", _:
            call("probe", peer, tag, comm, byref(status))
        case _:
            from_source = *received, step.source, tag
            call("sendrecv", *sent, peer, tag, *from_source, comm, byref(status))

    def finish() -> list[Any]:
        if step.start:
            call("wait", byref(request), byref(status))
        if step.call == "probe":
            # This use of `data` also keeps a send's buffer alive until it has been waited for.
            return [words(status.source, status.tag, status.count * data.itemsize)]
        if step.call == "send":
            return []
        parts = [output[: status.count], words(status.source, status.tag)]
        return parts[: 1 + (None in (step.peer, step.tag))]

    return finish


def begin(step: Step) -> Finish:
    is_odd = step.layout in ("strided", "unaligned")
    step, comm = replace(step, layout="plain") if is_odd else step, groups[-1]
    match step.call:
        case "split" | "duplicate":
            groups.append(new := c_void_p())
            if step.call == "split":
                call("comm_split", comm, step.color, step.key, byref(new))
            else:
                call("comm_dup", comm, byref(new))
            return lambda: [words(ask("comm_rank", new), ask("comm_size", new))]
        case "close":
            call("comm_close", groups.pop())
            return list
        case "send" | "receive" | "probe" | "send_receive":
            return message(comm, step)
    return lambda: collective(comm, step, is_odd)


groups = [c_void_p()]
call("comm_join", byref(groups[0]))
interpret(begin)
