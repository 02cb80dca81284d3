"""The methods that torch calls on a process group, from Python and from C++.

torch fixes their names and arguments. Most accept two forms: a list of one tensor with an options object,
or a bare tensor followed by a root, an operator and a timeout.
"""

import inspect
import sys
from datetime import timedelta
from types import CodeType
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from .._errors import JoinError, UnsupportedError
from . import _collectives as collectives
from . import _monitored_barrier
from ._compiling import never_compiled
from ._member import Member
from ._tensors import BYTE_FLOATS, Tensors
from ._work import FOREVER, Finished

Timeout = timedelta | None

_ALL_REDUCE, _SUM = inspect.unwrap(dist.all_reduce).__code__, dist.ReduceOp.SUM
_BROADCAST = inspect.unwrap(dist.broadcast).__code__


@never_compiled
class Calls:
    _member: Member | None = None

    @property
    def member(self) -> Member:
        if self._member is None:
            raise JoinError("this group has no members until it is reconfigured")
        return self._member

    def allreduce(
        self, tensors: Tensors | Tensor, opts: Any = None, timeout: Timeout = None
    ) -> Finished:
        # Tensor parallelism makes this call twice a layer, so every attribute that is read counts.
        # `dist.all_reduce` passes a list of one and no timeout, and needs no work if it blocks.
        # Much of a small call's time is in PyTorch's own Python, so removing the checks of options
        # and threads, here and in `sum_at_once`, would gain little.
        if (
            (caller := sys._getframe().f_back)
            and caller.f_code is _ALL_REDUCE
            and not opts.asyncOp
            and opts.reduceOp == _SUM
            and (self._member or self.member).sum_at_once(tensors, caller.f_back)  # type: ignore[arg-type]
        ):
            return None  # type: ignore[return-value]
        # DDP makes this call for each bucket of gradients.
        if (
            type(opts) is dist.AllreduceOptions
            and opts.asyncOp
            and _op(opts) == collectives.SUM
            and opts.timeout <= FOREVER
            and type(tensors) is list
            and len(tensors) == 1
            and (work := self.member.sum_later(tensors[:]))
        ):
            return work
        ours = [*map(_as_given_to_all_reduce, _listed(tensors))]
        return self._call(collectives.all_reduce, opts, timeout, ours, ours, _op(opts))

    allreduce_sparse = allreduce

    def allreduce_coalesced(
        self, tensors: Tensors, opts: Any = None, timeout: Timeout = None
    ) -> Finished:
        ours = _listed(tensors)
        if any(it.is_sparse for it in ours):
            raise UnsupportedError("a coalesced all_reduce cannot take a sparse tensor")
        return self._call(collectives.all_reduce, opts, timeout, ours, ours, _op(opts))

    def reduce(
        self,
        tensors: Tensors | Tensor,
        opts: Any = None,
        op: Any = None,
        timeout: Timeout = None,
    ) -> Finished:
        ours, root = _listed(tensors), _root(opts)
        written = ours if root == self.member.rank else []
        arguments = _op(op if isinstance(opts, int) else opts), root
        work = self._call(collectives.reduce, opts, timeout, written, ours, *arguments)
        return work.yielding(ours)

    def broadcast(
        self, tensors: Tensors | Tensor, opts: Any = None, timeout: Timeout = None
    ) -> Finished:
        ours, root = [*map(_as_given_to_broadcast, _listed(tensors))], _root(opts)
        written = [] if root == self.member.rank else ours
        work = self._call(collectives.broadcast, opts, timeout, written, ours, root)
        return work.yielding(ours)

    def allgather(
        self,
        outputs: list[Tensors] | Tensors,
        inputs: Tensors | Tensor,
        opts: Any = None,
        timeout: Timeout = None,
    ) -> Finished:
        parts, ours = _chained(outputs), _listed(inputs)
        return self._call(collectives.all_gather, opts, timeout, parts, ours)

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
        gather = collectives.all_gather_single
        return self._call(gather, opts, None, list(outputs), list(inputs))

    def reduce_scatter(
        self,
        outputs: Tensors | Tensor,
        inputs: list[Tensors] | Tensors,
        opts: Any = None,
        timeout: Timeout = None,
    ) -> Finished:
        tensors = _listed(outputs), _chained(inputs)
        reduce = collectives.reduce_scatter
        return self._call(reduce, opts, timeout, *tensors, _op(opts))

    def reduce_scatter_single(
        self, output: Tensor, tensor: Tensor, opts: Any = None
    ) -> Finished:
        return self.reduce_scatter([output], [tensor], opts)

    reduce_scatter_single_coalesced = reduce_scatter

    def gather(
        self,
        outputs: list[Tensors] | Tensors,
        inputs: Tensors | Tensor,
        opts: Any = None,
        timeout: Timeout = None,
    ) -> Finished:
        tensors = _chained(outputs), _listed(inputs)
        return self._call(collectives.gather, opts, timeout, *tensors, _root(opts))

    def gather_single(
        self, output: Tensor, tensor: Tensor, opts: Any = None
    ) -> Finished:
        root = _root(opts)
        written = [output] if root == self.member.rank else []
        work = self._call(
            collectives.gather_single, opts, None, written, [tensor], root
        )
        return work.yielding([output])

    def scatter(
        self,
        outputs: Tensors | Tensor,
        inputs: list[Tensors] | Tensors,
        opts: Any = None,
        timeout: Timeout = None,
    ) -> Finished:
        tensors = _listed(outputs), _chained(inputs)
        return self._call(collectives.scatter, opts, timeout, *tensors, _root(opts))

    def alltoall(self, outputs: Tensors, inputs: Tensors, opts: Any = None) -> Finished:
        tensors = list(outputs), list(inputs)
        return self._call(collectives.all_to_all, opts, None, *tensors)

    def all_to_all_single(
        self,
        output: Tensor,
        tensor: Tensor,
        output_rows: list[int],
        input_rows: list[int],
        opts: Any = None,
        timeout: Timeout = None,
    ) -> Finished:
        rows = [*map(int, output_rows)], [*map(int, input_rows)]
        exchange = collectives.all_to_all_single
        return self._call(exchange, opts, timeout, [output], [tensor], *rows)

    def barrier(self, opts: Any = None, timeout: Timeout = None) -> Finished:
        return self._call(collectives.barrier, opts, timeout, [], [])

    def monitored_barrier(
        self, timeout: Any = None, wait_all_ranks: bool = False
    ) -> None:
        """Every missing rank is named, whatever `wait_all_ranks` says."""
        given = getattr(timeout, "timeout", timeout)
        is_set = given is not None and given >= timedelta(0)
        _monitored_barrier.run(self.member, given if is_set else self.member.timeout)

    def send(self, tensors: Tensors, to: int, tag: int) -> Finished:
        (tensor,) = tensors
        return self.member.send(tensor, to, tag)

    def recv(self, tensors: Tensors, source: int, tag: int) -> Finished:
        (tensor,) = tensors
        return self.member.receive(tensor, source, tag)

    def recv_anysource(self, tensors: Tensors, tag: int) -> Finished:
        (tensor,) = tensors
        return self.member.receive(tensor, None, tag)

    # Their earlier names, which parts of torch still use.
    _allgather_base = all_gather_single
    allgather_into_tensor_coalesced = all_gather_single_coalesced
    _reduce_scatter_base = reduce_scatter_single
    reduce_scatter_tensor_coalesced = reduce_scatter
    gather_into_tensor = gather_single
    alltoall_base = all_to_all_single

    def getBackendName(self) -> str:
        return "allhands"

    def _get_sequence_number_for_group(self) -> int:
        return self.member.calls_made

    def _set_sequence_number_for_group(self) -> None:
        """Every rank counts from 0, so there is nothing to agree on."""

    def _call(
        self,
        collective: collectives.Collective,
        opts: Any,
        timeout: Timeout,
        outputs: Tensors,
        inputs: Tensors,
        *arguments: object,
    ) -> Finished:
        is_async = getattr(opts, "asyncOp", True)
        if timeout is None:
            timeout = (
                opts if isinstance(opts, timedelta) else getattr(opts, "timeout", None)
            )
        if timeout is None or timeout <= FOREVER:
            return self.member.call(collective, is_async, outputs, inputs, arguments)
        work = self.member.call(collective, True, outputs, inputs, arguments, timeout)
        if not is_async:
            work.wait()
        return work


def _op(opts: Any) -> int:
    given: Any = dist.ReduceOp.SUM if opts is None else getattr(opts, "reduceOp", opts)
    # Comparing is quicker than asking for the number.
    return collectives.SUM if given == _SUM else int(getattr(given, "op", given))


def _as_given_to_broadcast(tensor: Tensor) -> Tensor:
    """`dist.broadcast` passes `float8` on as bytes, which hides a mismatch of dtypes."""
    given = _given_to(_BROADCAST, tensor) if tensor.dtype == torch.uint8 else tensor
    return given if given.dtype in BYTE_FLOATS else tensor


def _as_given_to_all_reduce(tensor: Tensor) -> Tensor:
    """`dist.all_reduce` passes on a real view of a complex tensor.

    The sum of a sparse tensor has new entries, which a view would not pass on to its base.
    """
    given = _given_to(_ALL_REDUCE, tensor) if tensor.is_sparse else tensor
    return given if given.is_complex() else tensor


def _given_to(function: CodeType, tensor: Tensor) -> Tensor:
    """The user's tensor, if that function is our caller. Only the function's decorator still has it."""
    frame = sys._getframe().f_back
    while frame and frame.f_globals.get("__name__", "").startswith("allhands."):
        frame = frame.f_back
    if not (frame and frame.f_code is function and frame.f_back):
        return tensor
    names = frame.f_back.f_locals
    given = (names.get("args") or [names.get("kwargs", {}).get("tensor")])[0]
    return given if isinstance(given, Tensor) else tensor


def _root(opts: Any) -> int:
    return int(getattr(opts, "rootRank", opts or 0))


def _listed(tensors: Tensors | Tensor) -> Tensors:
    return [tensors] if isinstance(tensors, Tensor) else list(tensors)


def _chained(lists: list[Tensors] | Tensors) -> Tensors:
    return [tensor for tensors in lists for tensor in _listed(tensors)]
