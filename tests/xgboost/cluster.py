"""Starts and stops the processes of a federated job: servers, stock workers and our party."""

from __future__ import annotations

import multiprocessing
import os
import queue
import subprocess
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import xgboost as xgb
import xgboost.federated

TARGET = Path(os.environ.get("CARGO_TARGET_DIR", Path(__file__).parents[2] / "target"))
#: Seconds after which anything awaited counts as hung.
PATIENCE = 60

Settings = dict[str, Any]
Task = Callable[..., Any]

# Importing XGBoost takes longer than most tests, so workers fork from a process that has.
_PROCESSES = multiprocessing.get_context("forkserver")
_PROCESSES.set_forkserver_preload(["xgboost"])


@dataclass(frozen=True)
class Tls:
    """The PEM files of one end: its certificate, its key, and what it trusts the other end by."""

    cert: Path
    key: Path
    trusted: Path


@dataclass(frozen=True)
class Server:
    port: int
    world_size: int

    def settings(self, rank: int, tls: Tls | None = None) -> Settings:
        """What a party needs to join. XGBoost and allhands use the same names."""
        settings: Settings = {
            "federated_server_address": f"localhost:{self.port}",
            "federated_world_size": self.world_size,
            "federated_rank": rank,
        }
        if tls:
            settings["federated_server_cert_path"] = str(tls.trusted)
            settings["federated_client_key_path"] = str(tls.key)
            settings["federated_client_cert_path"] = str(tls.cert)
        return settings


@dataclass(frozen=True)
class Hub(Server):
    log: queue.Queue[str]

    def wait_for_log(self, *words: str) -> None:
        """Skips log lines up to the first that has all the words."""
        deadline = time.monotonic() + PATIENCE
        while True:
            line = self.log.get(timeout=max(0, deadline - time.monotonic()))
            if all(word in line for word in words):
                return


class WorkerError(Exception):
    """XGBoost raised in a worker."""


@dataclass(frozen=True)
class Child:
    """A Python process that runs stock XGBoost."""

    process: multiprocessing.process.BaseProcess
    outcome: Connection

    def has_finished(self) -> bool:
        return self.outcome.poll()

    def result(self) -> Any:
        assert self.outcome.poll(PATIENCE), "the process hung"
        result = self.outcome.recv()
        if isinstance(result, WorkerError):
            raise result
        return result


@dataclass(frozen=True)
class Party:
    """A process that runs party.rs."""

    process: subprocess.Popen[str]

    def result(self) -> str:
        output, errors = self.process.communicate(timeout=PATIENCE)
        if self.process.returncode != 0:
            raise WorkerError(errors)
        return output


def _work(outcome: Connection, settings: Settings, task: Task, *args: Any) -> None:
    try:
        with xgb.collective.CommunicatorContext(
            dmlc_communicator="federated", **settings
        ):
            result = task(*args)
    except xgb.core.XGBoostError as error:
        result = WorkerError(str(error))
    outcome.send(result)


def _serve(outcome: Connection, world_size: int, tls: Tls | None) -> None:
    xgb.set_config(verbosity=0)
    arguments = xgboost.federated.run_federated_server(
        world_size,
        0,
        server_key_path=str(tls.key) if tls else None,
        server_cert_path=str(tls.cert) if tls else None,
        client_cert_path=str(tls.trusted) if tls else None,
        blocking=False,
    )
    outcome.send(arguments)
    threading.Event().wait()


class Cluster(ExitStack):
    """Whatever is started through it is killed when it closes. `echo` prints the hubs' logs."""

    def __init__(self, allhands: Path, echo: bool = True) -> None:
        super().__init__()
        self.echo = echo
        self.allhands = allhands

    def _popen(
        self, command: list[str | Path], env: dict[str, str]
    ) -> subprocess.Popen[str]:
        pipe = subprocess.PIPE
        process = self.enter_context(
            subprocess.Popen(
                command, env=os.environ | env, stdout=pipe, stderr=pipe, text=True
            )
        )
        self.callback(process.kill)
        return process

    def _fork(self, target: Task, *args: Any) -> Child:
        outcome, theirs = _PROCESSES.Pipe(duplex=False)
        process = _PROCESSES.Process(target=target, args=(theirs, *args))
        process.start()
        theirs.close()
        self.callback(process.join)
        self.callback(process.kill)
        return Child(process, outcome)

    def hub(self, world_size: int, *options: str, tls: Tls | None = None) -> Hub:
        command: list[str | Path] = [
            self.allhands,
            "hub",
            "-n",
            str(world_size),
            *options,
        ]
        command += ["--listen", "127.0.0.1:0"]
        if tls:
            command += ["--cert", tls.cert, "--key", tls.key, "--ca", tls.trusted]
        process = self._popen(command, {})
        log: queue.Queue[str] = queue.Queue()

        def relay() -> None:
            for line in process.stderr or ():
                if self.echo:
                    print(line, end="")
                log.put(line)

        reader = threading.Thread(target=relay)
        reader.start()
        self.callback(reader.join)
        self.callback(process.kill)
        assert process.stdout
        return Hub(int(process.stdout.readline().rsplit(":", 1)[1]), world_size, log)

    def stock_server(self, world_size: int, tls: Tls | None = None) -> Server:
        """It serves only one job, and cannot be kept to the loopback address."""
        return Server(
            self._fork(_serve, world_size, tls).result()["dmlc_tracker_port"],
            world_size,
        )

    def worker(self, settings: Settings, task: Task, *args: Any) -> Child:
        """Runs `task(*args)` as a stock XGBoost worker."""
        return self._fork(_work, settings, task, *args)

    def party(
        self, settings: Settings, program: Path, *args: str, trusts: bool = True
    ) -> Party:
        """Runs a program that joins through the FEDERATED_* variables.

        It sends in the clear, as stock XGBoost needs, unless `trusts` is false.
        """
        settings = settings | ({"federated_trust_server": 1} if trusts else {})
        variables = {key.upper(): str(value) for key, value in settings.items()}
        return Party(self._popen([program, *args], variables))
