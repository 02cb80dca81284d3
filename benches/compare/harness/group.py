"""One contender's processes, which sleep between orders. See workers/README.md."""

import os
import select
import signal
import socket
import struct
import subprocess
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import IO, NoReturn, Self

from . import HarnessError
from .hosts import Host

PATIENCE_SECONDS = 60
EXIT_SECONDS = 5


class Group:
    def __init__(self, name: str) -> None:
        self.name = name
        self._folder = tempfile.TemporaryDirectory(prefix="compare-")
        self.folder = Path(self._folder.name)
        self.socket_path = self.folder / "socket"
        self._log = (self.folder / "log").open("a")
        self._listener = socket.create_server(
            str(self.socket_path), family=socket.AF_UNIX
        )
        self._children: list[subprocess.Popen[str]] = []
        self._ranks: list[_Rank] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        """Asks first, since a rank that is killed leaves files in /dev/shm."""
        self._listener.close()
        for rank in self._ranks:
            rank.hang_up()
        self._wait_for_children()
        self._signal_children(signal.SIGTERM)
        self._wait_for_children()
        self._signal_children(signal.SIGKILL)
        for rank in self._ranks:
            rank.kill()
        self._wait_for_children()
        self._log.close()
        self._folder.cleanup()

    def start(self, host: Host, *command: object, **variables: object) -> None:
        self._spawn(host, command, variables, stdout=self._log.fileno())

    def start_server(self, host: Host, *command: object, **variables: object) -> str:
        """Returns the first line that the server prints, which says how to reach it."""
        output = self._spawn(host, command, variables, stdout=subprocess.PIPE).stdout
        assert output
        self._wait_until_readable(output)
        return output.readline().strip() or self._fail("its server printed no address")

    def await_ranks(self, count: int) -> None:
        while len(self._ranks) < count:
            self._wait_until_readable(self._listener)
            self._ranks.append(_Rank(self._listener.accept()[0]))
        # Ranks that had each formed a group of one would pass every check, and fast.
        greetings = sorted(self._reply_of(rank) for rank in self._ranks)
        if greetings != [[rank, count] for rank in range(count)]:
            self._fail(f"expected one group of {count}, but the ranks say {greetings}")

    def run(self, collective: str, size: int, calls: int, bursts: int) -> list[int]:
        """Returns the nanoseconds that each burst took on the rank where it took longest."""
        for rank in self._ranks:
            # A rank that has gone is reported below, with its output.
            with suppress(ConnectionError):
                rank.socket.sendall(f"{collective} {size} {calls} {bursts}\n".encode())
        replies = [self._reply_of(rank) for rank in self._ranks]
        return [max(times) for times in zip(*replies, strict=True)]

    def cpu_seconds(self) -> float:
        pids = {process.pid for process in self._children} | {
            r.pid for r in self._ranks
        }
        nanoseconds = 0
        for pid in pids:
            for thread in Path(f"/proc/{pid}/task").glob("*/schedstat"):
                with suppress(OSError):
                    nanoseconds += int(thread.read_text().split()[0])
        return nanoseconds / 1e9

    def _spawn(
        self,
        host: Host,
        command: tuple[object, ...],
        variables: dict[str, object],
        stdout: int,
    ) -> subprocess.Popen[str]:
        settings = {name: str(value) for name, value in variables.items()}
        child = subprocess.Popen(
            [*host.enter, *map(str, command)],
            env=os.environ | {"TMPDIR": str(self.folder)} | settings,
            stdin=subprocess.DEVNULL,
            stdout=stdout,
            stderr=self._log,
            text=True,
            start_new_session=True,
        )
        self._children.append(child)
        return child

    def _reply_of(self, rank: "_Rank") -> list[int]:
        self._wait_until_readable(rank.socket)
        with suppress(ConnectionError):
            if reply := rank.replies.readline():
                return [int(number) for number in reply.split()]
        # A rank in Python closes its socket before it prints its reason.
        self._wait_for_children()
        self._fail("a rank has exited")

    def _wait_until_readable(self, source: socket.socket | IO[str]) -> None:
        for _ in range(PATIENCE_SECONDS):
            if select.select([source], [], [], 1)[0]:
                return
            if any(child.poll() for child in self._children):
                self._fail("a process has failed")
        self._fail(f"no answer in {PATIENCE_SECONDS} s")

    def _fail(self, problem: str) -> NoReturn:
        output = (self.folder / "log").read_text(errors="replace")
        raise HarnessError(f"{self.name}: {problem}\n{output[-4000:]}".rstrip())

    def _wait_for_children(self) -> None:
        deadline = time.monotonic() + EXIT_SECONDS
        for child in self._children:
            with suppress(subprocess.TimeoutExpired):
                child.wait(deadline - time.monotonic())

    def _signal_children(self, number: signal.Signals) -> None:
        for child in self._children:
            if child.poll() is None:
                os.killpg(child.pid, number)


class _Rank:
    """A launcher may have started this process, so we learn its id from the socket."""

    def __init__(self, connection: socket.socket) -> None:
        self.socket = connection
        self.replies = connection.makefile()
        credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
        self.pid: int = struct.unpack("3i", credentials)[0]
        # Unlike an id, a descriptor cannot come to mean another process.
        self._process = os.pidfd_open(self.pid)

    def hang_up(self) -> None:
        self.replies.close()
        self.socket.close()

    def kill(self) -> None:
        with suppress(ProcessLookupError):
            signal.pidfd_send_signal(self._process, signal.SIGKILL)
        os.close(self._process)
