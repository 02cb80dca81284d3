"""Installs the peers and builds the workers. Each step is skipped when it is up to date."""

import json
import os
import shutil
import subprocess
import sys
import tomllib
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from . import HarnessError
from .plan import FROM_PYTHON, VARIANTS

HOME = Path(__file__).resolve().parents[1]
REPOSITORY = HOME.parents[1]
WORKERS = HOME / "workers"

CONDA_PACKAGES = ["openmpi=5", "pytorch-cpu=2.13", "numpy", "mpi4py"]
XGBOOST_VERSION = "3.2.0"
INTEL_MPI_VERSION = "2021.19.0"

_PIP = [sys.executable, "-m", "pip", "install", "--no-deps", "--upgrade"]


@dataclass(frozen=True)
class Installation:
    work: Path
    conda: Path

    def program(self, name: str) -> Path:
        return self.work / "bin" / name

    @property
    def python_packages(self) -> Path:
        return self.work / "python"

    @property
    def open_mpi_library(self) -> Path:
        return self.conda / "lib/libmpi.so"

    @property
    def intel_mpi(self) -> Path:
        return self.work / f"intelmpi-{INTEL_MPI_VERSION}"

    def prepare(self, contenders: Collection[str]) -> None:
        if any(name in contenders for name in ("allhands", *VARIANTS)):
            self._cargo(REPOSITORY, "--bin=allhands", "--bench=compare")
        if any(
            name in contenders for name in ("openmpi", "intelmpi", "gloo", *FROM_PYTHON)
        ):
            self._create_conda_prefix()
        if any(name in contenders for name in FROM_PYTHON):
            self._install_python_package()
        if "openmpi" in contenders:
            self._compile_work("openmpi", "mpi.c", *using(self.open_mpi_library))
        if "intelmpi" in contenders:
            self._compile_work("intelmpi", "mpi.c", *using(self._install_intel_mpi()))
        if "xgboost" in contenders:
            self._compile_work("xgboost", "xgboost.c", *using(self._install_xgboost()))
        if "nexar" in contenders:
            self._cargo(WORKERS / "nexar", f"--target-dir={self.work / 'nexar'}")
        if "bare" in contenders:
            for name in "bare", "bare_tcp":
                self._compile_work(name, f"{name}.c", "-O3", "-march=native")

    def versions(self, contenders: Collection[str]) -> list[str]:
        versions = [f"allhands {_version_of_allhands()}"]
        if "openmpi" in contenders:
            versions.append(f"Open MPI {self._conda_version('openmpi')}")
        if "intelmpi" in contenders:
            versions.append(f"Intel MPI {INTEL_MPI_VERSION}")
        if any(name in contenders for name in ("gloo", *FROM_PYTHON)):
            versions.append(f"Gloo of PyTorch {self._conda_version('pytorch')}")
        if "xgboost" in contenders:
            versions.append(f"XGBoost {XGBOOST_VERSION}")
        if "nexar" in contenders:
            manifest = tomllib.loads((WORKERS / "nexar/Cargo.toml").read_text())
            versions.append(f"nexar {manifest['dependencies']['nexar'].lstrip('=')}")
        return versions

    def _create_conda_prefix(self) -> None:
        create_conda_prefix(self.conda, *CONDA_PACKAGES)

    def _conda_version(self, package: str) -> str:
        for record in (self.conda / "conda-meta").glob(f"{package}-[0-9]*.json"):
            return record.name.split("-")[-2]
        raise HarnessError(f"{self.conda} does not have {package}")

    def _install_python_package(self) -> None:
        _pip_install(self.python_packages, REPOSITORY / "python")

    def _install_xgboost(self) -> Path:
        target = self.work / f"xgboost-{XGBOOST_VERSION}"
        if not target.exists():
            _pip_install(target, f"xgboost=={XGBOOST_VERSION}")
        return target / "xgboost/lib/libxgboost.so"

    def _install_intel_mpi(self) -> Path:
        if not self.intel_mpi.exists():
            packages = [f"impi-{it}=={INTEL_MPI_VERSION}" for it in ("rt", "devel")]
            run(*_PIP, "--prefix", self.intel_mpi, *packages)
        return self.intel_mpi / "lib/libmpi.so.12"

    def _compile_work(self, name: str, source: str, *options: str) -> None:
        self._compile(name, source, str(WORKERS / "method.c"), *options)

    def _compile(self, name: str, source: str, *options: str) -> None:
        """Takes a fraction of a second, so it is done every time."""
        compiler = [os.environ.get("CC", "cc"), "-O2", "-Wall", "-Wextra"]
        sources = [WORKERS / source, WORKERS / "orders.c"]
        run(*compiler, "-o", self.program(name), *sources, *options)

    def _cargo(self, package: Path, *options: str) -> None:
        """Links what it builds into `bin`, since a bench target's name ends in a hash."""
        build = [
            "cargo",
            "build",
            "--release",
            "--message-format=json-render-diagnostics",
        ]
        messages = run(*build, "--manifest-path", package / "Cargo.toml", *options)
        for message in map(json.loads, messages.splitlines()):
            if executable := message.get("executable"):
                link = self.program(message["target"]["name"])
                link.unlink(missing_ok=True)
                link.symlink_to(executable)


def create_conda_prefix(prefix: Path, *packages: str) -> None:
    if prefix.exists():
        return
    conda = next(filter(shutil.which, ["micromamba", "mamba", "conda"]), None)
    if conda is None:
        raise HarnessError(f"installing {packages[0]} needs micromamba, mamba or conda")
    options = ["--yes", "--override-channels", "--channel=conda-forge"]
    run(conda, "create", *options, "--prefix", prefix, *packages)


def using(library: Path) -> list[str]:
    """The C compiler's options for a library that is installed under a prefix."""
    headers = library.parents[1] / "include"
    return [str(library), f"-Wl,-rpath,{library.parent}", f"-isystem{headers}"]


def _pip_install(target: Path, package: str | Path) -> None:
    run(*_PIP, "--target", target, package)


def _version_of_allhands() -> str:
    manifest = tomllib.loads((REPOSITORY / "Cargo.toml").read_text())
    return str(manifest["package"]["version"])


def run(*command: str | Path) -> str:
    done = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=False)
    if done.returncode != 0:
        raise HarnessError(f"this command failed: {' '.join(map(str, command))}")
    return done.stdout
