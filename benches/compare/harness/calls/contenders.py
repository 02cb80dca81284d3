"""How each contender's worker is built and started."""

import shutil
from collections.abc import Collection
from pathlib import Path

from ..group import Group
from ..install import REPOSITORY, WORKERS, Installation, create_conda_prefix, run, using
from ..launch import Launcher


class CallsInstallation(Installation):
    def prepare(self, contenders: Collection[str]) -> None:
        self._create_conda_prefix()
        self._cargo(REPOSITORY, "--bin=allhands")
        if "numpy" in contenders:
            self._install_python_package()
        if "allhands" in contenders:
            for name, options in {
                "allhands": using(self._install_c_library()),
                "openmpi": [*using(self.open_mpi_library), "-DUSE_MPI"],
                "intelmpi": [*using(self._install_intel_mpi()), "-DUSE_MPI"],
            }.items():
                self._compile(f"calls-{name}", "calls.c", *options)

    def versions(self, contenders: Collection[str]) -> list[str]:
        # mpi4py runs on Open MPI, and our worker for NumPy runs without PyTorch here.
        versions = super().versions({*contenders, "openmpi"} - {"numpy"})
        if "mpi4py" in contenders:
            versions.append(f"mpi4py {self._conda_version('mpi4py')}")
        return versions

    def _install_c_library(self) -> Path:
        """Installs the library as docs/c.md tells its users to."""
        tools, prefix = self.work / "cargo-c", self.work / "capi"
        cargo_c = shutil.which("cargo-cinstall")
        if cargo_c is None:
            create_conda_prefix(tools, "cargo-c")
        run(
            cargo_c or tools / "bin/cargo-cinstall",
            "cinstall",
            "--release",
            f"--manifest-path={REPOSITORY / 'capi/Cargo.toml'}",
            # cargo-c and cargo take each other's builds for stale.
            f"--target-dir={self.work / 'capi-target'}",
            "--library-type=cdylib",
            f"--prefix={prefix}",
            "--libdir=lib",
        )
        return prefix / "lib/liballhands.so"


class CallsLauncher(Launcher):
    def launch(self, group: Group) -> None:
        installation = self.installation
        in_c = [installation.program(f"calls-{group.name}"), group.socket_path]
        python = installation.conda / "bin/python"
        in_python = [python, "-B", WORKERS / "calls.py", group.socket_path, group.name]
        match group.name:
            case "allhands":
                self._allhands(group, *in_c)
            case "openmpi":
                self._open_mpi(group, *in_c)
            case "intelmpi":
                self._intel_mpi(group, *in_c)
            case "numpy":
                self._allhands(
                    group, *in_python, PYTHONPATH=installation.python_packages
                )
            case "mpi4py":
                self._open_mpi(group, *in_python)
