"""Fixtures. The `run` script beside this file builds the two programs that they need."""

import subprocess
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import pytest
from cluster import TARGET, Cluster, Tls

BUILT = TARGET / "debug"
ALLHANDS = BUILT / "allhands"
PARTY = BUILT / "examples" / "xgboost_party"
WORLD_SIZE = 3
RANKS = range(WORLD_SIZE)


@dataclass(frozen=True)
class Authority:
    """The files that `allhands certs` wrote."""

    folder: Path

    @classmethod
    def create(cls, folder: Path) -> "Authority":
        options = ["-n", str(WORLD_SIZE), "--host", "localhost", "--out", str(folder)]
        subprocess.run(
            [ALLHANDS, "certs", *options], check=True, stdout=subprocess.DEVNULL
        )
        return cls(folder)

    def _files(self, name: str) -> Tls:
        folder = self.folder
        return Tls(
            folder / f"{name}.pem", folder / f"{name}-key.pem", folder / "ca.pem"
        )

    def server(self) -> Tls:
        return self._files("server")

    def party(self, rank: int) -> Tls:
        return self._files(f"party-{rank}")


@pytest.fixture
def cluster() -> Iterator[Cluster]:
    with Cluster(ALLHANDS) as cluster:
        yield cluster


@pytest.fixture(scope="session")
def ca(tmp_path_factory: pytest.TempPathFactory) -> Authority:
    return Authority.create(tmp_path_factory.mktemp("ca"))


@pytest.fixture(scope="session")
def other_ca(tmp_path_factory: pytest.TempPathFactory) -> Authority:
    return Authority.create(tmp_path_factory.mktemp("other-ca"))
