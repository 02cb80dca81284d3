"""Joins a default group whose coordinator is a separate process, named by ALLHANDS_TORCH_COORDINATOR.

torch's `env://` rendezvous needs a store on rank 0, and needs all ranks to start together, so a restarted
rank would wait in it for ever. We replace that rendezvous: a rank first joins the coordinator, and the
group then makes a store.
"""

import importlib
import os
from collections.abc import Iterator
from datetime import timedelta
from typing import Any
from urllib.parse import parse_qsl, urlparse

import torch.distributed as dist

from . import _joining, _regrouping
from ._joining import Joined

VARIABLE = "ALLHANDS_TORCH_COORDINATOR"


def install() -> None:
    if not (address := os.environ.get(VARIABLE)):
        return
    handlers = importlib.import_module(
        "torch.distributed.rendezvous"
    )._rendezvous_handlers
    usual = handlers["env"]

    def rendezvous(url: str, **options: Any) -> Iterator[tuple[dist.Store, int, int]]:
        if dist.is_initialized():
            yield from usual(url, **options)
        else:
            yield _join(address, url, options.get("timeout", dist.default_pg_timeout))

    handlers["env"] = rendezvous


def _join(address: str, url: str, timeout: timedelta) -> tuple[dist.Store, int, int]:
    # Our child processes, such as the one that writes checkpoints, make groups of their own.
    os.environ.pop(VARIABLE, None)
    _joining.handed_over.clear()
    given = dict(parse_qsl(urlparse(url).query))
    place = {
        key: int(number)
        for key in ("rank", "world_size")
        if (number := given.get(key) or os.environ.get(key.upper()))
    }
    handle = _joining.join(timeout, coordinator=address, **place)
    joined, store = _regrouping.settled(Joined(handle, timeout), None)
    assert store
    _joining.handed_over.append(joined)
    rank, _, size, _ = joined.handle.place()
    return store, rank, size
