"""The group that this thread trains in, and the ways in which its ranks come to agree."""

import hashlib
import re
import reprlib
import threading
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import chain, takewhile
from operator import eq
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

from .. import _native
from .._communicator import Communicator
from .._errors import MismatchError, UnsupportedError
from ._private import Booster

_Result = TypeVar("_Result")
_thread = threading.local()
_brief = reprlib.Repr()
_brief.maxlist, _brief.maxstring = 12, 100


class Group:
    """One `network` block. Its errors are raised on every rank, so that none is left waiting."""

    def __init__(self, comm: Communicator) -> None:
        self.comm = comm
        # In a federated group, only a sum may depend on this rank's rows. The other ranks can read
        # the input of any other call, and so all that is passed to `refuse` and `agree`.
        self.is_federated = comm._handle.is_federated
        self._digests: list[str | None] = []
        self._in_training: WeakKeyDictionary[Booster, int] = WeakKeyDictionary()

    def refuse(self, reason: str | None) -> None:
        """Raises an `UnsupportedError` if any rank gives a reason."""
        reasons = self.comm.all_gather_value(reason)
        if first := next(filter(None, reasons), None):
            ranks = [rank for rank, it in enumerate(reasons) if it == first]
            raise UnsupportedError(f"LightGBM in a group: {first}", ranks)

    def agree(self, facts: Mapping[str, Any] | None) -> dict[str, Any]:
        """Returns the facts that the ranks have in common, or raises a `MismatchError`.

        A rank that passes `None` is left out of the comparison. If all ranks do, the result is empty.
        """
        gathered = enumerate(self.comm.all_gather_value(facts))
        given = {rank: it for rank, it in gathered if it is not None}
        for name in dict.fromkeys(chain(*given.values())):
            _require_same(name, {rank: it.get(name) for rank, it in given.items()})
        return dict(next(iter(given.values()), {}))

    def begin_training(self, booster: Booster) -> None:
        self._in_training[booster] = len(self._digests)
        self._digests.append(None)

    def is_training(self, booster: Booster) -> bool:
        return booster in self._in_training

    def end_training(self, booster: Booster) -> None:
        if (index := self._in_training.pop(booster, None)) is not None:
            self._digests[index] = digest_model(booster)

    def compare_models(self) -> None:
        for booster in list(self._in_training):
            self.end_training(booster)
        if self.comm.world_size == 1:
            return
        # A booster that the program has dropped in mid-training has no digest.
        gathered = self.comm.all_gather_value(self._digests)
        for number, digests in enumerate(zip(*gathered, strict=True), start=1):
            known = {rank: it for rank, it in enumerate(digests) if it}
            _require_same(f"the digest of the block's model number {number}", known)


def _require_same(name: str, by_rank: Mapping[int, Any]) -> None:
    counts = Counter(map(repr, by_rank.values())).most_common()
    if len(counts) < 2:
        return
    odd = [rank for rank, it in by_rank.items() if repr(it) != counts[0][0]]
    usual = next(rank for rank in by_rank if rank not in odd)
    ranks = sorted([usual, odd[0]])
    values = [by_rank[rank] for rank in ranks]
    if all(isinstance(it, list) and len(it) > _brief.maxlist for it in values):
        # The first few items of long lists may well be the same.
        start = sum(1 for _ in takewhile(bool, map(eq, *values)))
        name, values = f"{name}, from index {start}", [it[start:] for it in values]
    first, second = (
        f"rank {rank} has {_brief.repr(it)}"
        for rank, it in zip(ranks, values, strict=True)
    )
    raise MismatchError(
        f"LightGBM in a group: the ranks differ in {name}: {first}, but {second}",
        by_rank if counts[0][1] == counts[1][1] else odd,
    )


def digest_model(booster: Booster) -> str:
    """A hash of everything in the model that a prediction depends on."""
    trees = booster.model_to_string().partition("\nend of trees")[0]
    # LightGBM describes a tree of one leaf by the number of this rank's rows.
    trees = re.sub(r"(?m)^(tree_sizes=.*|leaf_count=\d+)$", "", trees)
    categories = [list(map(str, it)) for it in booster.pandas_categorical or []]
    return hashlib.sha256(f"{trees}{categories}".encode()).hexdigest()[:16]


def current() -> Group | None:
    """This thread's group. It is `None` outside a block, and also in a group of one rank, where
    LightGBM needs no help."""
    return getattr(_thread, "group", None)


@contextmanager
def entered(comm: Communicator) -> Iterator[Group]:
    group = Group(comm)
    _thread.group = group if comm.world_size > 1 else None
    try:
        yield group
    finally:
        _thread.group = None


def apart(function: Callable[[], _Result]) -> _Result:
    """Runs the function on another thread, where LightGBM has no network and a separate log level."""
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function).result()


@contextmanager
def recording() -> Iterator[list[bytes]]:
    """Records LightGBM's all-gathers. The list holds their results once the `with` statement has ended."""
    results: list[bytes] = []
    _native.swap_lightgbm_recording([], True)
    try:
        yield results
    finally:
        results += _native.swap_lightgbm_recording([], False)


@contextmanager
def replaying(results: list[bytes]) -> Iterator[None]:
    """LightGBM's next all-gathers get these results, and send nothing."""
    _native.swap_lightgbm_recording(results, False)
    try:
        yield
    finally:
        unused = _native.swap_lightgbm_recording([], False)
    if unused:
        raise RuntimeError("this LightGBM leaves out an exchange that allhands needs")
