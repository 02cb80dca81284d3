"""The files in which a checkpoint holds shards.

`torch.distributed.checkpoint` stores them by name, which lets a group of any size read them. It would load
damaged tensors with no error, so we verify what it reads.
"""

import io
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from torch.distributed import checkpoint

from .._errors import InvalidInputError, describe
from ._state import verify

_INDEX = ".metadata"


def write(folder: Path, shards: dict[str, Any]) -> None:
    with _as_error(f"write {folder}"):
        checkpoint.save(shards, checkpoint_id=folder)


def checksum(folder: Path) -> int:
    """The checksum of the index of the shards. Each shard has a checksum of its own, but the index has none."""
    return zlib.crc32((folder / _INDEX).read_bytes())


def read(folder: Path, shards: dict[str, Any], expected_checksum: int) -> None:
    """Fills the tensors of `shards`."""
    if checksum(folder) != expected_checksum:
        raise InvalidInputError(f"{folder / _INDEX} is damaged")
    with _as_error(f"read {folder}"):
        checkpoint.load(shards, storage_reader=_VerifyingReader(folder))


class _VerifyingReader(checkpoint.FileSystemReader):
    def _slice_file(self, file: Any, sinfo: Any) -> IO[bytes]:
        # Each slice is what `torch.save` has made of one shard.
        shard = io.BytesIO(super()._slice_file(file, sinfo).read())
        verify(shard, sinfo.relative_path)
        shard.seek(0)
        return shard


@contextmanager
def _as_error(deed: str) -> Iterator[None]:
    """PyTorch tells all ranks of one rank's fault by an exception that `except Exception` does not catch."""
    try:
        yield
    except checkpoint.CheckpointException as error:
        rank = min(error.failures)
        text = f"rank {rank} cannot {deed}: {describe(error.failures[rank][0])}"
        raise InvalidInputError(text, sorted(error.failures)) from error
