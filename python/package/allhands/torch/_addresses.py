"""Where a rank listens, and where the others should dial it."""

import os
import socket
from contextlib import suppress
from ipaddress import ip_address
from pathlib import Path

import torch.distributed as dist


def tcp_store_of(store: dist.Store) -> dist.TCPStore | None:
    while isinstance(store, dist.PrefixStore):
        store = store.underlying_store
    return store if isinstance(store, dist.TCPStore) else None


def host_of(store: dist.Store) -> str | None:
    served = tcp_store_of(store)
    return served.host if served else None


def machine() -> str:
    """The same for processes that share a loopback interface. Host names are not unique."""
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text()
        return boot + os.readlink("/proc/self/ns/net")
    except OSError:
        return socket.gethostname()


def with_port(host: str, port: object) -> str:
    return f"[{host.strip('[]')}]:{port}" if ":" in host else f"{host}:{port}"


def bound_host(is_local: bool) -> str | None:
    """The one address to listen on, or `None` for every interface."""
    return os.environ.get("ALLHANDS_BIND") or ("127.0.0.1" if is_local else None)


def advertised_host(is_local: bool, known_host: str | None) -> str | None:
    """Our address for ranks that can all reach `known_host`. `None` stands for that host."""
    if chosen := os.environ.get("ALLHANDS_ADVERTISE") or bound_host(is_local):
        return chosen
    places = (
        socket.getaddrinfo(known_host, 1, type=socket.SOCK_DGRAM) if known_host else []
    )
    for family, kind, _, _, place in places:
        # Connecting picks a route, and sends nothing.
        with suppress(OSError), socket.socket(family, kind) as probe:
            probe.connect(place)
            own = str(probe.getsockname()[0])
            if own == place[0] or ip_address(own).is_loopback:
                # That host is this machine, and the others know their own way to it.
                return None
            return own
    return socket.gethostname()
