"""Where ranks run: on loopback, or in network namespaces joined by slow links."""

import os
import signal
import subprocess
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from . import HarnessError
from .plan import LINK_GBIT_PER_SECOND


@dataclass(frozen=True)
class Host:
    ip: str
    interface: str
    # Put before a command, this runs it on the host.
    enter: tuple[str, ...] = ()


LOOPBACK = Host("127.0.0.1", "lo")


class NoLinkError(HarnessError):
    """This kernel or this user cannot make the namespaces or the link."""


@contextmanager
def linked_hosts(
    gbit_per_second: int = LINK_GBIT_PER_SECOND, relay: Sequence[str] = ()
) -> Iterator[list[Host]]:
    """The namespaces have no names, so they vanish with their last process.

    `relay` is a command that makes the tun devices far0 and far1, in the place of a plain wire.
    """
    with ExitStack() as stack:
        pids = [stack.enter_context(_namespace()) for _ in range(2)]
        hosts = _hosts_in(pids)
        if relay:
            stack.enter_context(_started([*hosts[0].enter, *relay]))
            _set_up(hosts[0], f"ip link set far1 netns {pids[1]}")
            for number, host in enumerate(hosts):
                _set_up(
                    host, f"ip link set far{number} name wire mtu 9000 txqueuelen 10000"
                )
        else:
            _set_up(
                hosts[0], f"ip link add wire type veth peer name wire netns {pids[1]}"
            )
        for host in hosts:
            _bring_up(host, gbit_per_second)
            if relay:
                _set_up(host, "ip route change 192.0.2.0/24 dev wire congctl cubic")
        yield hosts


@contextmanager
def switched_hosts(count: int, gbit_per_second: int) -> Iterator[list[Host]]:
    """As `linked_hosts`, for any number on a switch. Each link is limited both ways."""
    with ExitStack() as stack:
        pids = [stack.enter_context(_namespace()) for _ in range(count + 1)]
        *hosts, switch = _hosts_in(pids)
        _set_up(switch, "ip link add switch up type bridge")
        for pid, host in zip(pids, hosts, strict=False):
            port = f"port{pid}"
            _set_up(switch, f"ip link add {port} type veth peer name wire netns {pid}")
            _set_up(switch, f"ip link set {port} up master switch")
            _limit(switch, port, gbit_per_second)
            _bring_up(host, gbit_per_second)
        yield hosts


def _hosts_in(pids: list[int]) -> list[Host]:
    return [
        Host(f"192.0.2.{number}", "wire", ("nsenter", f"-t{pid}", "--net", "--uts"))
        for number, pid in enumerate(pids, start=1)
    ]


def _bring_up(host: Host, gbit_per_second: int) -> None:
    # Libraries tell hosts apart by name, and an address needs no name server.
    _set_up(host, f"hostname {host.ip}")
    _set_up(host, f"ip address add {host.ip}/24 dev wire")
    _set_up(host, "ip link set lo up")
    _set_up(host, "ip link set wire up")
    _limit(host, "wire", gbit_per_second)


def _limit(host: Host, device: str, gbit_per_second: int) -> None:
    limit = f"rate {gbit_per_second}gbit burst 128kb latency 50ms"
    _set_up(host, f"tc qdisc add dev {device} root tbf {limit}")


@contextmanager
def _namespace() -> Iterator[int]:
    """Held open by a `cat` that ends with its input, and so with us, even if we are killed."""
    with _started(
        ["unshare", "--net", "--uts", "sh", "-c", "echo ready; exec cat"]
    ) as pid:
        try:
            yield pid
        finally:
            _kill_all_in_namespace_of(pid)


@contextmanager
def _started(command: list[str]) -> Iterator[int]:
    """A program that says when it is ready, and ends with its input."""
    pipe = subprocess.PIPE
    with subprocess.Popen(
        command, stdin=pipe, stdout=pipe, stderr=subprocess.STDOUT, text=True
    ) as process:
        assert process.stdout
        if (answer := process.stdout.readline().strip()) != "ready":
            raise NoLinkError(answer)
        yield process.pid


def _kill_all_in_namespace_of(holder: int) -> None:
    """Open MPI's daemon detaches itself, and can outlive an interrupted `mpirun`."""
    namespace = Path(f"/proc/{holder}/ns/net").readlink()
    assert namespace != Path("/proc/self/ns/net").readlink()
    for process in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            if (process / "ns/net").readlink() == namespace:
                os.kill(int(process.name), signal.SIGKILL)


def _set_up(host: Host, command: str) -> None:
    done = subprocess.run(
        [*host.enter, *command.split()], capture_output=True, text=True, check=False
    )
    if done.returncode != 0:
        raise NoLinkError(f"{command}: {done.stderr.strip()}")
