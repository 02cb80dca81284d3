"""Joining a group, and the calls on it."""

import os
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from types import TracebackType
from typing import Any, Literal, NoReturn, Self, TypeAlias, TypeVar, overload

from numpy.typing import NDArray

from . import _exit, _native, _rows, _settings
from ._arrays import Array, Given
from ._background import Pending
from ._compressor import Compressor
from ._errors import describe_failure
from ._messages import Messages
from ._stats import CallRecord, Stats
from ._values import decode, encode

Op: TypeAlias = Literal[
    "sum", "average", "product", "min", "max", "bit_and", "bit_or", "bit_xor"
]
Value = TypeVar("Value")


def join(**settings: _settings.Setting) -> "Communicator":
    """Joins a group, once all its ranks have arrived.

    The `ALLHANDS_*` variables and the launcher's variables say which group to join. Without
    any, the rank is alone. A keyword such as `coordinator`, `rank` or `call_timeout`
    overrides its variable.
    """
    return Communicator(_native.Handle.join(_settings.layers(os.environ, settings)))


def in_memory(world_size: int) -> list["Communicator"]:
    """Makes a whole group within this process: its ranks in order, one for each thread."""
    return [Communicator(handle) for handle in _native.Handle.in_memory(world_size)]


@dataclass(frozen=True, kw_only=True)
class Origin:
    """A rank's number in the previous group, and how many calls it had finished."""

    rank: int
    finished: int


class Communicator(Messages):
    """One rank's handle to its group. Get one from `join`.

    Every rank must make the same collective calls in the same order, on arrays of the same
    dtype and size. Threads that call on their own schedule each need a `duplicate`, or calls
    of the same shape could pair up crosswise.

    An array is a NumPy array, or any object with the buffer protocol or DLPack. An array that
    is not C-contiguous is copied, and a result is copied back when the call or its `wait`
    returns.

    A failure anywhere in the group, a bad argument included, raises an `Error` on every
    rank. After that, calls fail at once, and `recover` goes on with the ranks that are left.

    A `with` block closes the communicator at the end, or aborts the group if an exception
    escapes.
    """

    def __init__(self, handle: _native.Handle) -> None:
        self._handle = handle
        self._rank, self._local_rank, self._size, self._is_distributed = handle.place()
        # The handle of the newest group. The communicators that `recover` and `admit` return
        # share this list, so that the `with` block of any of them closes the newest group.
        self._latest = [handle]
        _exit.handles.add(handle)

    @property
    def rank(self) -> int:
        """This rank's number in the group, from 0."""
        return self._rank

    @property
    def local_rank(self) -> int:
        """This rank's index among the ranks on its host, in the group that was joined."""
        return self._local_rank

    @property
    def world_size(self) -> int:
        """The number of ranks in the group."""
        return self._size

    @property
    def is_distributed(self) -> bool:
        """Whether this rank joined a group, even a group of one, as opposed to being alone."""
        return self._is_distributed

    @overload
    def all_reduce(
        self,
        array: Given,
        op: Op = "sum",
        *,
        out: None = None,
        compression: Compressor | None = None,
    ) -> Given: ...
    @overload
    def all_reduce(
        self,
        array: Array,
        op: Op = "sum",
        *,
        out: Given,
        compression: Compressor | None = None,
    ) -> Given: ...
    def all_reduce(
        self,
        array: Array,
        op: Op = "sum",
        *,
        out: Array | None = None,
        compression: Compressor | None = None,
    ) -> Array:
        """Combines the ranks' arrays in place, or into `out`. Returns the array that it wrote.

        Every rank gets the same bits. With `out`, `array` is only read, unless `out` is `array`.

        With `compression`, a sum or average of `float32` is rounded on its way between hosts.
        """
        lossy = None if compression is None else self._lossy(array, compression)
        self._handle.run("all_reduce", array, op, None, out, lossy)
        return array if out is None else out

    @overload
    def reduce(
        self, array: Given, op: Op = "sum", root: int = 0, *, out: None = None
    ) -> Given: ...
    @overload
    def reduce(
        self, array: Array, op: Op = "sum", root: int = 0, *, out: Given
    ) -> Given: ...
    def reduce(
        self, array: Array, op: Op = "sum", root: int = 0, *, out: Array | None = None
    ) -> Array:
        """Combines the ranks' arrays into the array of `root` only, or into the root's `out`.

        The other ranks' arrays may be read-only, and their `out` is left alone. Returns `out`
        if it is given, and otherwise `array`.
        """
        self._handle.run("reduce", array, op, root, out)
        return array if out is None else out

    @overload
    def reduce_scatter(
        self, array: Array, op: Op = "sum", *, out: None = None
    ) -> NDArray[Any]: ...
    @overload
    def reduce_scatter(self, array: Array, op: Op = "sum", *, out: Given) -> Given: ...
    def reduce_scatter(
        self, array: Array, op: Op = "sum", *, out: Array | None = None
    ) -> Array:
        """Combines the ranks' arrays, and returns this rank's part, in a new array or in `out`.

        A flat array of real numbers is cut as by `numpy.array_split`. Any other array must
        have a length that the world size divides.
        """
        if out is None:
            part = self._handle.run("reduce_scatter", _rows.sent(array), op, None)
            return _rows.like(array, part, self._rank)
        self._handle.run("reduce_scatter", array, op, None, out)
        return out

    def scan(self, array: Given, op: Op = "sum") -> Given:
        """Gives rank r the combination of the arrays of ranks 0 to r, in place. Returns `array`."""
        self._handle.run("scan", array, op, None)
        return array

    def exclusive_scan(self, array: Given, op: Op = "sum") -> Given:
        """As `scan`, without this rank's own array. Rank 0 gets the identity, such as 0."""
        self._handle.run("exclusive_scan", array, op, None)
        return array

    def broadcast(self, array: Given, root: int = 0) -> Given:
        """Fills every rank's array with a copy of the root's array. Returns `array`.

        The root's array may be read-only.
        """
        self._handle.run("broadcast", array, None, root)
        return array

    @overload
    def all_gather(self, array: Array, *, out: None = None) -> NDArray[Any]: ...
    @overload
    def all_gather(self, array: Array, *, out: Given) -> Given: ...
    def all_gather(self, array: Array, *, out: Array | None = None) -> Array:
        """Joins the ranks' arrays along the first axis, in a new array or in `out`."""
        if out is None:
            gathered = self._handle.run("all_gather", _rows.sent(array), None, None)
            return _rows.like(array, gathered, self._rank)
        self._handle.run("all_gather", array, None, None, out)
        return out

    def all_gather_v(self, array: Array) -> list[NDArray[Any]]:
        """Returns each rank's array. The arrays may differ in shape."""
        values = self._handle.run("all_gather_v", _rows.sent(array), None, None)
        layouts = self._handle.run("all_gather_v", _rows.layout(array), None, None)
        return _rows.parts(array, values, layouts)

    def gather(self, array: Array, root: int = 0) -> NDArray[Any] | None:
        """As `all_gather` for `root`. The others get `None`."""
        gathered = self._handle.run("gather", _rows.sent(array), None, root)
        return _rows.like(array, gathered, root) if self._rank == root else None

    def gather_v(self, array: Array, root: int = 0) -> list[NDArray[Any]] | None:
        """As `all_gather_v` for `root`. The others get `None`."""
        values = self._handle.run("gather_v", _rows.sent(array), None, root)
        layouts = self._handle.run("gather_v", _rows.layout(array), None, root)
        return _rows.parts(array, values, layouts) if self._rank == root else None

    def scatter(self, array: Array, root: int = 0) -> NDArray[Any]:
        """Returns this rank's part of the root's array, cut as by `reduce_scatter`.

        The other ranks' arrays only give the dtype and the shape of a row, and may be empty.
        """
        part = self._handle.run("scatter", _rows.sent(array), None, root)
        return _rows.like(array, part, root)

    def scatter_v(
        self, array: Array, counts: Sequence[int] | None, root: int = 0
    ) -> NDArray[Any]:
        """As `scatter`, with `counts[r]` rows for rank r. Only the root's counts are used."""
        part = self._handle.run("scatter_v", _rows.sent(array), counts, root)
        return _rows.like(array, part, root)

    @overload
    def all_to_all(self, array: Array, *, out: None = None) -> NDArray[Any]: ...
    @overload
    def all_to_all(self, array: Array, *, out: Given) -> Given: ...
    def all_to_all(self, array: Array, *, out: Array | None = None) -> Array:
        """Sends rank r part r of equal parts. Joins the parts received, in a new array or in `out`."""
        if out is None:
            received = self._handle.run("all_to_all", _rows.sent(array), None, None)
            return _rows.like(array, received, self._rank)
        self._handle.run("all_to_all", array, None, None, out)
        return out

    def all_to_all_v(self, array: Array, counts: Sequence[int]) -> list[NDArray[Any]]:
        """Sends rank r the next `counts[r]` rows, and returns what each rank has sent."""
        values = self._handle.run("all_to_all_v", _rows.sent(array), counts, None)
        layouts = self._handle.run("all_gather_v", _rows.layout(array), None, None)
        return _rows.parts(array, values, layouts)

    def barrier(self) -> None:
        """Returns once every rank has called it."""
        self._handle.run("barrier", None, None, None)

    @overload
    def start_all_reduce(
        self,
        array: Given,
        op: Op = "sum",
        *,
        out: None = None,
        compression: Compressor | None = None,
    ) -> Pending[Given]: ...
    @overload
    def start_all_reduce(
        self,
        array: Array,
        op: Op = "sum",
        *,
        out: Given,
        compression: Compressor | None = None,
    ) -> Pending[Given]: ...
    def start_all_reduce(
        self,
        array: Array,
        op: Op = "sum",
        *,
        out: Array | None = None,
        compression: Compressor | None = None,
    ) -> Pending[Array]:
        """As `all_reduce`, in the background. It takes its turn among the collectives now."""
        lossy = None if compression is None else self._lossy(array, compression)
        started = self._handle.start("all_reduce", array, op, None, out, lossy)
        return Pending(started, lambda _: array if out is None else out)

    @overload
    def start_reduce(
        self, array: Given, op: Op = "sum", root: int = 0, *, out: None = None
    ) -> Pending[Given]: ...
    @overload
    def start_reduce(
        self, array: Array, op: Op = "sum", root: int = 0, *, out: Given
    ) -> Pending[Given]: ...
    def start_reduce(
        self, array: Array, op: Op = "sum", root: int = 0, *, out: Array | None = None
    ) -> Pending[Array]:
        """As `reduce`, in the background."""
        started = self._handle.start("reduce", array, op, root, out)
        return Pending(started, lambda _: array if out is None else out)

    @overload
    def start_reduce_scatter(
        self, array: Array, op: Op = "sum", *, out: None = None
    ) -> Pending[NDArray[Any]]: ...
    @overload
    def start_reduce_scatter(
        self, array: Array, op: Op = "sum", *, out: Given
    ) -> Pending[Given]: ...
    def start_reduce_scatter(
        self, array: Array, op: Op = "sum", *, out: Array | None = None
    ) -> Pending[Array]:
        """As `reduce_scatter`, in the background."""
        if out is not None:
            started = self._handle.start("reduce_scatter", array, op, None, out)
            return Pending(started, lambda _: out)
        started = self._handle.start("reduce_scatter", _rows.sent(array), op, None)
        return Pending(started, lambda part: _rows.like(array, part, self._rank))

    def start_scan(self, array: Given, op: Op = "sum") -> Pending[Given]:
        """As `scan`, in the background."""
        return Pending(self._handle.start("scan", array, op, None), lambda _: array)

    def start_exclusive_scan(self, array: Given, op: Op = "sum") -> Pending[Given]:
        """As `exclusive_scan`, in the background."""
        return Pending(
            self._handle.start("exclusive_scan", array, op, None), lambda _: array
        )

    def start_broadcast(self, array: Given, root: int = 0) -> Pending[Given]:
        """As `broadcast`, in the background."""
        return Pending(
            self._handle.start("broadcast", array, None, root), lambda _: array
        )

    @overload
    def start_all_gather(
        self, array: Array, *, out: None = None
    ) -> Pending[NDArray[Any]]: ...
    @overload
    def start_all_gather(self, array: Array, *, out: Given) -> Pending[Given]: ...
    def start_all_gather(
        self, array: Array, *, out: Array | None = None
    ) -> Pending[Array]:
        """As `all_gather`, in the background."""
        if out is not None:
            started = self._handle.start("all_gather", array, None, None, out)
            return Pending(started, lambda _: out)
        started = self._handle.start("all_gather", _rows.sent(array), None, None)
        return Pending(started, lambda rows: _rows.like(array, rows, self._rank))

    def start_all_gather_v(self, array: Array) -> Pending[list[NDArray[Any]]]:
        """As `all_gather_v`, in the background."""
        return _rows.PendingParts(
            self._handle.start("all_gather_v", _rows.sent(array), None, None),
            self._handle.start("all_gather_v", _rows.layout(array), None, None),
            lambda *flat: _rows.parts(array, *flat),
        )

    def start_gather(self, array: Array, root: int = 0) -> Pending[NDArray[Any] | None]:
        """As `gather`, in the background."""
        return Pending(
            self._handle.start("gather", _rows.sent(array), None, root),
            lambda rows: _rows.like(array, rows, root) if self._rank == root else None,
        )

    def start_gather_v(
        self, array: Array, root: int = 0
    ) -> Pending[list[NDArray[Any]] | None]:
        """As `gather_v`, in the background."""
        return _rows.PendingParts(
            self._handle.start("gather_v", _rows.sent(array), None, root),
            self._handle.start("gather_v", _rows.layout(array), None, root),
            lambda *flat: _rows.parts(array, *flat) if self._rank == root else None,
        )

    def start_scatter(self, array: Array, root: int = 0) -> Pending[NDArray[Any]]:
        """As `scatter`, in the background."""
        started = self._handle.start("scatter", _rows.sent(array), None, root)
        return Pending(started, lambda part: _rows.like(array, part, root))

    def start_scatter_v(
        self, array: Array, counts: Sequence[int] | None, root: int = 0
    ) -> Pending[NDArray[Any]]:
        """As `scatter_v`, in the background."""
        started = self._handle.start("scatter_v", _rows.sent(array), counts, root)
        return Pending(started, lambda part: _rows.like(array, part, root))

    @overload
    def start_all_to_all(
        self, array: Array, *, out: None = None
    ) -> Pending[NDArray[Any]]: ...
    @overload
    def start_all_to_all(self, array: Array, *, out: Given) -> Pending[Given]: ...
    def start_all_to_all(
        self, array: Array, *, out: Array | None = None
    ) -> Pending[Array]:
        """As `all_to_all`, in the background."""
        if out is not None:
            started = self._handle.start("all_to_all", array, None, None, out)
            return Pending(started, lambda _: out)
        started = self._handle.start("all_to_all", _rows.sent(array), None, None)
        return Pending(started, lambda rows: _rows.like(array, rows, self._rank))

    def start_all_to_all_v(
        self, array: Array, counts: Sequence[int]
    ) -> Pending[list[NDArray[Any]]]:
        """As `all_to_all_v`, in the background."""
        return _rows.PendingParts(
            self._handle.start("all_to_all_v", _rows.sent(array), counts, None),
            self._handle.start("all_gather_v", _rows.layout(array), None, None),
            lambda *flat: _rows.parts(array, *flat),
        )

    def start_barrier(self) -> Pending[None]:
        """As `barrier`, in the background."""
        return Pending(self._handle.start("barrier", None, None, None), lambda _: None)

    def broadcast_value(self, value: Value | None, root: int = 0) -> Value:
        """Gives every rank a copy of the root's object. What the others pass is ignored.

        Objects travel as pickles of up to 2 GiB. A federated group takes only built-in
        numbers, strings, bytes and containers, since a pickle of anything else can run code.
        """
        handle, call = self._handle, "broadcast_value"
        data = encode(handle, call, value if self._rank == root else None)
        copy: Value = decode(handle, call, handle.broadcast_value(data, root))
        return copy

    def all_gather_value(self, value: Value) -> list[Value]:
        """Gives every rank copies of all the ranks' objects, in rank order."""
        handle, call = self._handle, "all_gather_value"
        parts = handle.all_gather_value(encode(handle, call, value))
        return [decode(handle, call, part) for part in parts]

    def gather_value(self, value: Value, root: int = 0) -> list[Value] | None:
        """As `all_gather_value` for `root`. The others get `None`."""
        handle, call = self._handle, "gather_value"
        parts = handle.gather_value(encode(handle, call, value), root)
        return None if parts is None else [decode(handle, call, it) for it in parts]

    def scatter_value(self, values: Iterable[Value] | None, root: int = 0) -> Value:
        """Gives rank r a copy of the root's object r. What the others pass is ignored."""
        handle, call, parts = self._handle, "scatter_value", []
        if self._rank == root:
            if not isinstance(values, Iterable):
                handle.refuse(call, "the root must pass an object for each rank")
            parts = [encode(handle, call, value) for value in values]
        copy: Value = decode(handle, call, handle.scatter_value(parts, root))
        return copy

    def all_reduce_value(
        self, value: Value, merge: Callable[[Value, Value], Value]
    ) -> Value:
        """Merges the ranks' objects along a tree, and gives every rank the result.

        `merge` gets the object of the lower ranks first. It should be associative, and must
        not call this communicator.
        """
        handle, call = self._handle, "all_reduce_value"

        def merge_bytes(lower: bytes, upper: bytes) -> bytes:
            both = decode(handle, call, lower), decode(handle, call, upper)
            return encode(handle, call, merge(*both))

        data = handle.all_reduce_value(encode(handle, call, value), merge_bytes)
        merged: Value = decode(handle, call, data)
        return merged

    def split(self, color: int, key: int = 0) -> "Communicator":
        """Makes one sub-group for each `color`, ordered by `key` and then by rank."""
        return Communicator(self._handle.split(color, key))

    def duplicate(self) -> "Communicator":
        """A sub-group of the same ranks, for a thread that calls on its own schedule."""
        return Communicator(self._handle.duplicate())

    def recover(self) -> "Communicator":
        """After a failure, forms a new group of the survivors, and returns its communicator.

        The survivors keep their order and are numbered from 0. They may have finished different
        numbers of calls, so bring their state into line before going on. This communicator
        stays failed, and the end of its `with` block closes the new communicator.
        """
        return self._succeed(self._handle.recover())

    def newcomers(self) -> int:
        """How many ranks wait for `admit`. It is a collective, with one answer for all."""
        return self._handle.newcomers()

    def admit(self) -> "Communicator":
        """Forms a new group of these ranks and the newcomers, as `recover` does."""
        return self._succeed(self._handle.admit())

    def origins(self) -> list[Origin]:
        """Where each rank was before `recover` or `admit`. Newcomers have no entry."""
        return [Origin(rank=r, finished=calls) for r, calls in self._handle.origins()]

    def stats(self) -> Stats:
        """This rank's counts and last calls. It can be read after a failure too."""
        calls, sent, received, waited, recent = self._handle.stats()
        return Stats(
            calls=calls,
            bytes_sent=sent,
            bytes_received=received,
            seconds_waited=waited,
            recent_calls=[CallRecord._of(*facts) for facts in recent],
        )

    def abort(self, reason: object) -> None:
        """Fails every rank's calls with an `AbortedError` that has this text."""
        self._handle.abort(str(reason))

    def close(self) -> None:
        """Leaves the group and waits until every rank has.

        If the group has failed and no call has raised the error yet, `close` raises it. A
        transfer that is still unmatched fails once its peer closes too.
        """
        self._handle.close()

    def _lossy(self, array: Array, compressor: object) -> tuple[str, object]:
        """The name of a compressed sum's format, and its residual."""
        if not isinstance(compressor, Compressor):
            self._handle.refuse(
                "all_reduce", "compression must be an allhands.Compressor"
            )
        return compressor.compression, compressor._residual_for(_rows.viewed(array))

    def _succeed(self, handle: _native.Handle) -> "Communicator":
        successor = Communicator(handle)
        self._latest[0], successor._latest = handle, self._latest
        return successor

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        exception: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        (handle,) = self._latest
        if handle.is_inherited:
            return
        if failure := describe_failure(exception, handle.is_federated):
            handle.abort(failure)
        handle.close()

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            "a communicator cannot be copied; each process must join by itself"
        )

    def __repr__(self) -> str:
        return f"<allhands.Communicator: rank {self._rank} of {self._size}>"
