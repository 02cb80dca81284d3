"""How each library starts its ranks."""

import json
import os
import secrets
import shlex
import socket
from dataclasses import dataclass
from pathlib import Path

from .group import Group
from .hosts import Host
from .install import WORKERS, Installation
from .plan import Layout

OPEN_MPI_TRANSPORTS = {"shm": "self,sm", "tcp": "self,tcp", "link": "self,sm,tcp"}


@dataclass(frozen=True)
class Launcher:
    installation: Installation
    layout: Layout
    hosts: list[Host]

    def launch(self, group: Group) -> None:
        in_rust = [self.installation.program("compare"), group.socket_path]
        in_c = [self.installation.program(group.name), group.socket_path]
        match group.name:
            case "allhands":
                self._allhands(group, *in_rust, "blocking")
            case "join_local" | "join":
                self._allhands(group, *in_rust, group.name)
            case "reproducible":
                self._allhands(group, *in_rust, "blocking", ALLHANDS_REPRODUCIBLE=1)
            case "openmpi":
                self._open_mpi(group, *in_c)
            case "intelmpi":
                self._intel_mpi(group, *in_c)
            case "gloo":
                self._gloo(group)
            case "numpy" | "torch_allhands" | "torch_gloo":
                self._from_python(group)
            case "xgboost":
                self._xgboost(group)
            case "nexar":
                self._nexar(group)
            case "bare":
                is_tcp = self.layout.transport == "tcp"
                program = self.installation.program("bare_tcp" if is_tcp else "bare")
                group.start(
                    self.hosts[0], program, group.socket_path, self.layout.ranks
                )

    def _placement(self) -> list[tuple[int, Host]]:
        """Neighbouring ranks share a host, which is the kindest order for a ring."""
        ranks = self.layout.ranks
        return [(r, self.hosts[r * len(self.hosts) // ranks]) for r in range(ranks)]

    def _transport(self) -> str:
        """`shm` means TCP between hosts. Unlike `auto`, it cannot fall back unnoticed."""
        return "tcp" if self.layout.transport == "tcp" else "shm"

    def _allhands(self, group: Group, *worker: object, **settings: object) -> None:
        command, first = self.installation.program("allhands"), self.hosts[0]
        ranks = self.layout.ranks
        settings["ALLHANDS_TRANSPORT"] = self._transport()
        if len(self.hosts) == 1:
            group.start(first, command, "run", "-n", ranks, "--", *worker, **settings)
            return
        settings["ALLHANDS_TOKEN"] = secrets.token_hex()
        coordinator = [command, "coordinator", "-n", ranks, "--listen", f"{first.ip}:0"]
        address = group.start_server(first, *coordinator, **settings).split()[-1]
        settings |= {"ALLHANDS_COORDINATOR": address, "ALLHANDS_WORLD_SIZE": ranks}
        for rank, host in self._placement():
            group.start(
                host, *worker, ALLHANDS_RANK=rank, ALLHANDS_HOST=host.ip, **settings
            )

    def _open_mpi(self, group: Group, *worker: object) -> None:
        ranks, first = self.layout.ranks, self.hosts[0]
        options = f"""
            -n {ranks} --allow-run-as-root
            --mca pml ob1 --mca btl {OPEN_MPI_TRANSPORTS[self.layout.transport]}
            --mca btl_tcp_if_include {first.interface}
        """.split()
        if self._is_crowded():
            options += ["--oversubscribe", "--mca", "mpi_yield_when_idle", "1"]
        if len(self.hosts) == 1:
            options += ["--bind-to", "core:overload-allowed"]
        else:
            # Two hosts that are one machine would each bind a rank to the same core.
            options += ["--bind-to", "none"]
            slots = ",".join(
                f"{host.ip}:{ranks // len(self.hosts)}" for host in self.hosts
            )
            shell = _write_remote_shell(group.folder, self.hosts[1])
            options += ["--host", slots, "--prtemca", "plm_ssh_agent", str(shell)]
        mpirun = self.installation.conda / "bin/mpirun"
        group.start(first, mpirun, *options, *worker)

    def _intel_mpi(self, group: Group, *worker: object) -> None:
        root = self.installation.intel_mpi
        settings = {
            "I_MPI_ROOT": root,
            "PATH": f"{root / 'bin'}:{os.environ['PATH']}",
            "LD_LIBRARY_PATH": root / "lib",
            "I_MPI_FABRICS": "shm",
        }
        if self.layout.transport == "tcp":
            settings |= {
                "I_MPI_FABRICS": "ofi",
                # Or its small collectives would still use shared memory.
                "I_MPI_COLL_INTRANODE": "pt2pt",
                "FI_PROVIDER": "tcp",
                # Its wheel has no libfabric, and Open MPI brings one.
                "I_MPI_OFI_LIBRARY": self.installation.conda / "lib/libfabric.so.1",
                "FI_TCP_IFACE": self.hosts[0].interface,
            }
        if self._is_crowded():
            settings |= {"I_MPI_THREAD_YIELD": 2, "I_MPI_SPIN_COUNT": 1}
        launcher = [root / "bin/mpiexec.hydra", "-launcher", "fork"]
        group.start(
            self.hosts[0], *launcher, "-n", self.layout.ranks, *worker, **settings
        )

    def _is_crowded(self) -> bool:
        return self.layout.ranks > len(os.sched_getaffinity(0))

    def _gloo(self, group: Group) -> None:
        python = self.installation.conda / "bin/python"
        worker = [python, "-B", WORKERS / "gloo.py", group.socket_path]
        for rank, host in self._placement():
            store = group.folder / "store"
            group.start(host, *worker, rank, self.layout.ranks, host.ip, store)

    def _from_python(self, group: Group) -> None:
        python, ranks = self.installation.conda / "bin/python", self.layout.ranks
        worker = [
            python,
            "-B",
            WORKERS / "from_python.py",
            group.socket_path,
            group.name,
        ]
        settings = {
            "PYTHONPATH": self.installation.python_packages,
            "ALLHANDS_TRANSPORT": self._transport(),
        }
        if group.name == "numpy":
            command = [python, "-m", "allhands", "run", "-n", ranks, "--"]
            group.start(self.hosts[0], *command, *worker, **settings)
            return
        for rank, host in self._placement():
            group.start(
                host,
                *worker,
                rank,
                ranks,
                group.folder / "store",
                GLOO_SOCKET_IFNAME=host.interface,
                ALLHANDS_BIND=host.ip,
                ALLHANDS_HOST=host.ip,
                **settings,
            )

    def _xgboost(self, group: Group) -> None:
        program, first = self.installation.program("xgboost"), self.hosts[0]
        sort_by_task = 1
        tracker = {
            "dmlc_communicator": "rabit",
            "host": first.ip,
            "port": 0,
            "n_workers": self.layout.ranks,
            "sortby": sort_by_task,
        }
        settings = json.loads(
            group.start_server(first, program, "tracker", json.dumps(tracker))
        )
        for rank, host in self._placement():
            own_settings = json.dumps(settings | {"dmlc_task_id": str(rank)})
            group.start(host, program, group.socket_path, own_settings)

    def _nexar(self, group: Group) -> None:
        worker = [self.installation.program("nexar-worker"), group.socket_path]
        seed, token = f"{self.hosts[0].ip}:{_free_udp_port()}", secrets.token_hex()
        for rank, host in self._placement():
            arguments = [rank, self.layout.ranks, host.ip, seed]
            group.start(host, *worker, *arguments, NEXAR_CLUSTER_TOKEN=token)


def _write_remote_shell(folder: Path, host: Host) -> Path:
    """Stands in for ssh, which takes a host's name and then a command line."""
    script = folder / "remote-shell"
    script.write_text(f'#!/bin/sh\nshift\nexec {shlex.join(host.enter)} sh -c "$*"\n')
    script.chmod(0o700)
    return script


def _free_udp_port() -> int:
    with socket.socket(type=socket.SOCK_DGRAM) as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])
