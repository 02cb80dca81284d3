"""The process group that torch calls, from Python and from C++.

torch fixes the names and the arguments of its methods. Most take lists of one tensor, and in
place of their options a bare operator or root.
"""

from collections.abc import Callable
from datetime import timedelta
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch import Tensor

from .._communicator import Communicator
from .._errors import UnsupportedError
from . import _collectives as collectives
from ._collectives import Tensors
from ._member import Member
from ._work import FOREVER, Finished

# torch's stubs describe these methods by overloads, which no Python function can match.
# mypy: disable-error-code="override, assignment"


def create(options: Any, _: object) -> "Group":
    place = options.store, options.group_rank, options.group_size
    return Group(Member(*place, options.timeout, options.global_ranks_in_group), *place)


class Group(dist.ProcessGroup):
    def __init__(self, member: Member, store: dist.Store, rank: int, size: int) -> None:
        super().__init__(rank, size)  # type: ignore[call-arg]
        self._member, self._store = member, store
        self._name = self._description = ""

    def allreduce(self, tensors: Tensors | Tensor, opts: Any = None) -> Finished:
        ours, op = _listed(tensors), _op(opts)
        return self._call(
            "all_reduce",
            opts,
            [],
            ours,
            lambda comm: collectives.all_reduce(comm, ours, op),
        )

    allreduce_coalesced = allreduce

    def reduce(self, tensors: Tensors, opts: Any = None) -> Finished:
        op, root = _op(opts), _root(opts)
        return self._call(
            "reduce",
            opts,
            [],
            tensors,
            lambda comm: collectives.reduce(comm, tensors, op, root),
        )

    def broadcast(self, tensors: Tensors | Tensor, opts: Any = None) -> Finished:
        ours, root = _listed(tensors), _root(opts)
        return self._call(
            "broadcast",
            opts,
            [],
            ours,
            lambda comm: collectives.broadcast(comm, ours, root),
        )

    def allgather(
        self,
        outputs: list[Tensors] | Tensors,
        inputs: Tensors | Tensor,
        opts: Any = None,
    ) -> Finished:
        lists: Any = [outputs] if isinstance(inputs, Tensor) else outputs
        pairs = list(zip(map(list, lists), _listed(inputs), strict=True))

        def gather_each(comm: Communicator) -> None:
            for parts, tensor in pairs:
                collectives.all_gather(comm, parts, tensor)

        return self._call(
            "all_gather", opts, _listed(inputs), _chained(lists), gather_each
        )

    def allgather_coalesced(
        self, outputs_by_rank: list[Tensors], inputs: Tensors, opts: Any = None
    ) -> Finished:
        outputs = [list(parts) for parts in zip(*outputs_by_rank, strict=True)]
        return self.allgather(outputs, inputs, opts)

    def all_gather_single(
        self, output: Tensor, tensor: Tensor, opts: Any = None
    ) -> Finished:
        return self.all_gather_single_coalesced([output], [tensor], opts)

    def all_gather_single_coalesced(
        self, outputs: Tensors, inputs: Tensors, opts: Any = None
    ) -> Finished:
        pairs = list(zip(outputs, inputs, strict=True))

        def gather_each(comm: Communicator) -> None:
            for output, tensor in pairs:
                collectives.all_gather_into(comm, output, tensor)

        return self._call("all_gather", opts, inputs, outputs, gather_each)

    def reduce_scatter(
        self, outputs: Tensors, inputs: list[Tensors], opts: Any = None
    ) -> Finished:
        pairs, op = list(zip(outputs, map(list, inputs), strict=True)), _op(opts)

        def reduce_each(comm: Communicator) -> None:
            for output, parts in pairs:
                collectives.reduce_scatter(comm, output, parts, op)

        return self._call(
            "reduce_scatter", opts, _chained(inputs), outputs, reduce_each
        )

    def reduce_scatter_single(
        self, output: Tensor, tensor: Tensor, opts: Any = None
    ) -> Finished:
        return self.reduce_scatter([output], [[tensor]], opts)

    def reduce_scatter_single_coalesced(
        self, outputs: Tensors, inputs: Tensors, opts: Any = None
    ) -> Finished:
        return self.reduce_scatter(outputs, [[tensor] for tensor in inputs], opts)

    def gather(
        self, outputs: list[Tensors], inputs: Tensors, opts: Any = None
    ) -> Finished:
        parts, (tensor,), root = _chained(outputs), inputs, _root(opts)
        return self._call(
            "gather",
            opts,
            inputs,
            parts,
            lambda comm: collectives.gather(comm, parts, tensor, root),
        )

    def scatter(
        self, outputs: Tensors, inputs: list[Tensors], opts: Any = None
    ) -> Finished:
        (output,), parts, root = outputs, _chained(inputs), _root(opts)
        return self._call(
            "scatter",
            opts,
            parts,
            outputs,
            lambda comm: collectives.scatter(comm, output, parts, root),
        )

    def alltoall(self, outputs: Tensors, inputs: Tensors, opts: Any = None) -> Finished:
        outputs, inputs = list(outputs), list(inputs)
        return self._call(
            "all_to_all",
            opts,
            inputs,
            outputs,
            lambda comm: collectives.all_to_all(comm, outputs, inputs),
        )

    def all_to_all_single(
        self,
        output: Tensor,
        tensor: Tensor,
        output_rows: list[int],
        input_rows: list[int],
        opts: Any = None,
    ) -> Finished:
        rows = [*map(int, output_rows)], [*map(int, input_rows)]
        return self._call(
            "all_to_all",
            opts,
            [tensor],
            [output],
            lambda comm: collectives.all_to_all_single(comm, output, tensor, *rows),
        )

    def barrier(self, opts: Any = None) -> Finished:
        timeout: timedelta = getattr(opts, "timeout", FOREVER)
        if timeout <= FOREVER or _is_async(opts):
            return self._call("barrier", opts, [], [], Communicator.barrier)
        work = self._call("barrier", None, [], [], Communicator.barrier)
        work.wait(timeout)
        return work

    def send(self, tensors: Tensors, to: int, tag: int) -> Finished:
        (tensor,) = tensors
        return self._member.transfer(tensor, to, tag, is_receive=False)

    def recv(self, tensors: Tensors, source: int, tag: int) -> Finished:
        (tensor,) = tensors
        return self._member.transfer(tensor, source, tag, is_receive=True)

    def recv_anysource(self, tensors: Tensors, tag: int) -> NoReturn:
        raise UnsupportedError("allhands cannot receive from any rank; pass `src`")

    # Their earlier names, which parts of torch still use.
    _allgather_base = all_gather_single
    allgather_into_tensor_coalesced = all_gather_single_coalesced
    _reduce_scatter_base = reduce_scatter_single
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced
    alltoall_base = all_to_all_single

    def abort(self) -> None:
        self._member.abort("its process group was aborted")
        self._member.leave()

    def shutdown(self) -> None:
        self._member.leave()

    @property
    def _device_types(self) -> list[torch.device]:
        return [torch.device("cpu")]

    def get_group_store(self) -> dist.Store:
        return self._store

    def getBackendName(self) -> str:
        return "allhands"

    def getGroupName(self) -> str:
        return self._name

    def setGroupName(self, name: str) -> None:
        self._name = name

    def getGroupDesc(self) -> str:
        return self._description

    def setGroupDesc(self, description: str) -> None:
        self._description = description

    def _call(
        self,
        name: str,
        opts: Any,
        inputs: Tensors,
        outputs: Tensors,
        collective: Callable[[Communicator], None],
    ) -> Finished:
        return self._member.call(name, _is_async(opts), inputs, outputs, collective)


def _is_async(opts: Any) -> bool:
    return bool(getattr(opts, "asyncOp", True))


def _op(opts: Any) -> int:
    given: Any = dist.ReduceOp.SUM if opts is None else getattr(opts, "reduceOp", opts)
    return int(getattr(given, "op", given))


def _root(opts: Any) -> int:
    return int(getattr(opts, "rootRank", opts or 0))


def _listed(tensors: Tensors | Tensor) -> Tensors:
    return [tensors] if isinstance(tensors, Tensor) else list(tensors)


def _chained(lists: list[Tensors]) -> Tensors:
    return [tensor for tensors in lists for tensor in tensors]
