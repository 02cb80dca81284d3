"""Where ranks run: on loopback, or in two network namespaces joined by a slow link."""

import os
import signal
import subprocess
from collections.abc import Iterator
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
def linked_hosts() -> Iterator[list[Host]]:
    """The namespaces have no names, so they vanish with their last process."""
    with ExitStack() as stack:
        pids = [stack.enter_context(_namespace()) for _ in range(2)]
        hosts = [
            Host(f"192.0.2.{number}", "wire", ("nsenter", f"-t{pid}", "--net", "--uts"))
            for number, pid in enumerate(pids, start=1)
        ]
        _set_up(hosts[0], f"ip link add wire type veth peer name wire netns {pids[1]}")
        for host in hosts:
            # Libraries tell hosts apart by name, and an address needs no name server.
            _set_up(host, f"hostname {host.ip}")
            _set_up(host, f"ip address add {host.ip}/24 dev wire")
            _set_up(host, "ip link set lo up")
            _set_up(host, "ip link set wire up")
            limit = f"rate {LINK_GBIT_PER_SECOND}gbit burst 128kb latency 50ms"
            _set_up(host, f"tc qdisc add dev wire root tbf {limit}")
        yield hosts


@contextmanager
def _namespace() -> Iterator[int]:
    """Held open by a `cat` that ends with its input, and so with us, even if we are killed."""
    command = ["unshare", "--net", "--uts", "sh", "-c", "echo ready; exec cat"]
    pipe = subprocess.PIPE
    with subprocess.Popen(
        command, stdin=pipe, stdout=pipe, stderr=subprocess.STDOUT, text=True
    ) as holder:
        assert holder.stdout
        if (answer := holder.stdout.readline().strip()) != "ready":
            raise NoLinkError(answer)
        try:
            yield holder.pid
        finally:
            _kill_all_in_namespace_of(holder.pid)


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
