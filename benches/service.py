#!/usr/bin/env python3
"""Restarts and kills the replicas of `examples/service.rs` under steady requests, and times that.

Build it first, with `cargo build --example service`.
"""

import argparse
import json
import os
import socket
import subprocess
import threading
import time
from http.client import HTTPConnection, HTTPException
from typing import Any, NamedTuple

SIZE = 3


class Request(NamedTuple):
    began: float
    ended: float
    failure: str | None


class Replica:
    """One process, and a client that asks it for `/fleet` without a pause while it runs."""

    def __init__(self, program: str, coordinator: str, log: list[Request]) -> None:
        settings = {
            "ALLHANDS_COORDINATOR": coordinator,
            "ALLHANDS_TRANSPORT": "tcp",
            "COORDINATE": str(SIZE),
        }
        self.process = subprocess.Popen(
            [program], env=os.environ | settings, stdout=subprocess.PIPE, text=True
        )
        assert self.process.stdout
        self.address = self.process.stdout.readline().split()[-1]
        self.is_running = True
        self.client = threading.Thread(target=self._ask, args=[log], daemon=True)
        self.client.start()

    def _ask(self, log: list[Request]) -> None:
        connection = HTTPConnection(self.address, timeout=30)
        while self.is_running:
            began = time.monotonic()
            try:
                connection.request("GET", "/fleet")
                fleet: dict[str, Any] = json.load(connection.getresponse())
                failure = fleet["trouble"]
            except (OSError, HTTPException) as error:
                failure = repr(error)
            log.append(Request(began, time.monotonic(), failure))
        # The connection stays open, as a load balancer's does.
        self.idle_connection = connection

    def stop(self, signal: str) -> float:
        """Returns how long the process took to exit."""
        self.is_running = False
        self.client.join()
        began = time.monotonic()
        self.process.terminate() if signal == "TERM" else self.process.kill()
        status = self.process.wait()
        assert status == 0 or signal == "KILL", f"it exited with {status}"
        return time.monotonic() - began


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("program", nargs="?", default="target/debug/examples/service")
    program = parser.parse_args().program
    with socket.create_server(("127.0.0.1", 0)) as free:
        coordinator = f"127.0.0.1:{free.getsockname()[1]}"
    log: list[Request] = []
    replicas = [Replica(program, coordinator, log) for _ in range(SIZE)]
    try:
        time.sleep(1)
        for signal in ["TERM", "KILL"]:
            log.clear()
            exits = []
            for turn in 2 * [*range(SIZE)]:
                exits.append(replicas[turn].stop(signal))
                time.sleep(1)
                replicas[turn] = Replica(program, coordinator, log)
                time.sleep(1)
            failures = [request.failure for request in log if request.failure]
            slowest = max(request.ended - request.began for request in log)
            print(
                f"{signal}: {len(failures)} of {len(log)} requests missed a replica, the slowest "
                f"took {slowest:.3f} s, and the slowest exit {max(exits):.2f} s"
            )
            for failure in failures:
                print("   ", failure)
    finally:
        for replica in replicas:
            replica.stop("KILL")


if __name__ == "__main__":
    main()
