"""Makes a store for a group that has none, or whose store has died with its rank."""

import errno
import socket
from datetime import timedelta

import torch.distributed as dist

from .. import _native, _settings
from .._communicator import Communicator
from .._errors import JoinError
from . import _addresses

# The server is listening before anyone dials, so this only runs out if its rank has died.
_DIAL_TIMEOUT = timedelta(seconds=5)


def share(comm: Communicator, coordinator_host: str, timeout: timedelta) -> dist.Store:
    """A collective. Rank 0 serves the store."""
    is_local = len(set(comm.all_gather_value(_addresses.machine()))) == 1
    if comm.rank == 0:
        listener = _listen(_addresses.bound_host(is_local))
        host = _addresses.advertised_host(is_local, coordinator_host)
        port = listener.getsockname()[1]
        store = dist.TCPStore(
            (host or coordinator_host).strip("[]"),
            port,
            is_master=True,
            wait_for_workers=False,
            master_listen_fd=listener.detach(),
        )
        comm.broadcast_value((host, port))
    else:
        host, port = comm.broadcast_value(None)
        host = (host or coordinator_host).strip("[]")
        store = dist.TCPStore(host, port, timeout=_DIAL_TIMEOUT)
    store.set_timeout(timeout)
    return store


def _listen(host: str | None) -> socket.socket:
    first, last = _native.ports(_settings.layers(_native.ambient_variables(), {}))
    is_dual = host is None and socket.has_dualstack_ipv6()
    family = socket.AF_INET6 if is_dual or ":" in (host or "") else socket.AF_INET
    for port in range(first, last + 1):
        try:
            place = (host or "").strip("[]"), port
            return socket.create_server(place, family=family, dualstack_ipv6=is_dual)
        except OSError as error:
            if error.errno != errno.EADDRINUSE:
                raise
    raise JoinError(f"ports {first} to {last} are all in use; widen ALLHANDS_PORTS")
