"""Runs the coordinator and the store that a rank hosts for its group.

Other ranks may still need them, so they keep running after this rank has left.
"""

import os
import secrets
import threading
from contextlib import suppress

import torch.distributed as dist

from .. import _native, _settings
from .._errors import Error
from . import _addresses
from ._joining import Invitation

_lingering: set[_native.Coordinator] = set()
os.register_at_fork(after_in_child=_lingering.clear)
_kept_store: dist.TCPStore | None = None


def start_coordinator(
    size: int, token: str | None, is_local: bool, store_host: str | None
) -> tuple[_native.Coordinator, Invitation]:
    layers = _settings.layers(_native.ambient_variables(), {"token": token})

    def start(host: str) -> _native.Coordinator:
        listen = _addresses.with_port(host, 0)
        return _native.Coordinator(size, listen, layers, in_a_rank=True)

    if bound := _addresses.bound_host(is_local):
        coordinator = start(bound)
    else:
        try:
            coordinator = start("::")
        except Error:
            coordinator = start("0.0.0.0")
    host = _addresses.advertised_host(is_local, store_host)
    port = int(coordinator.address.rpartition(":")[2])
    return coordinator, Invitation(secrets.token_hex(8), host, port, token, is_local)


def keep_store(store: dist.Store) -> None:
    """Keeps the store that `init_process_group` made, for the next such call to share.

    Ranks that are quick to make that call would otherwise connect just before it closes.
    """
    global _kept_store
    _kept_store = _addresses.tcp_store_of(store)


def linger(coordinator: _native.Coordinator) -> None:
    _lingering.add(coordinator)
    # No thread can start once Python is exiting. `outlast_all` then does its work.
    with suppress(RuntimeError):
        threading.Thread(
            target=_outlast, args=[coordinator], name="allhands", daemon=False
        ).start()


def outlast_all() -> None:
    for coordinator in list(_lingering):
        _outlast(coordinator)


def _outlast(coordinator: _native.Coordinator) -> None:
    coordinator.outlast_group()
    coordinator.stop()
    _lingering.discard(coordinator)
