"""A folder of checkpoints, in which each checkpoint is a folder named after its step.

A checkpoint is written under a temporary name, and renamed when all of it is on the disk. So a folder
such as `step-500` is complete, wherever its writer was killed. The file `progress.json` in it has the
format's version and the sampler's position. The other files depend on the kind of training.
"""

import json
import os
import re
import secrets
import shutil
from pathlib import Path
from typing import Any

from ._errors import InvalidInputError

FORMAT = 1
# The older of the two is there in case the newer one holds a model that has diverged.
KEPT = 2
_NAME = re.compile(r"step-([1-9][0-9]*)(\.partial-[0-9a-f]+)?")


class Checkpoints:
    def __init__(self, folder: str | os.PathLike[str], kind: str) -> None:
        self._folder, self._kind = Path(folder).absolute(), kind
        # A folder that cannot be written to is refused now, and not after hours of training.
        self._folder.mkdir(parents=True, exist_ok=True)
        self.begin(0).rmdir()

    def newest(self) -> int:
        """The step of the newest complete checkpoint, or else 0."""
        return max(self._complete(), default=0)

    def path(self, step: int) -> Path:
        return self._folder / f"step-{step}"

    def progress(self, step: int) -> dict[str, Any]:
        """What was passed to `complete` for this step."""
        path = self.path(step) / "progress.json"
        try:
            found = json.loads(path.read_bytes())
            version, kind = found["format"], found.get("kind")
        except (OSError, ValueError, LookupError, TypeError) as error:
            raise InvalidInputError(f"cannot read {path}: {error}") from error
        if (version, kind) != (FORMAT, self._kind):
            raise InvalidInputError(
                f"{path} was written by {kind!r} in format {version!r}, "
                f"but this is {self._kind!r}, which reads format {FORMAT}"
            )
        return dict(found["progress"])

    def begin(self, step: int) -> Path:
        """Makes the temporary folder. Its name is new, since a dropped rank may still be writing."""
        partial = self._folder / f"step-{step}.partial-{secrets.token_hex(8)}"
        partial.mkdir()
        return partial

    def complete(self, partial: Path, step: int, progress: dict[str, Any]) -> None:
        """Gives the temporary folder its final name, and removes older checkpoints."""
        content = {"format": FORMAT, "kind": self._kind, "progress": progress}
        (partial / "progress.json").write_text(json.dumps(content))
        for path in *partial.iterdir(), partial:
            _sync(path)
        partial.rename(self.path(step))
        _sync(self._folder)
        kept = sorted(self._complete())[-KEPT:]
        for path, number, is_partial in self._entries():
            if number <= step and (is_partial or number not in kept):
                shutil.rmtree(path, ignore_errors=True)

    def _complete(self) -> list[int]:
        return [step for _, step, is_partial in self._entries() if not is_partial]

    def _entries(self) -> list[tuple[Path, int, bool]]:
        names = ((it, _NAME.fullmatch(it.name)) for it in self._folder.iterdir())
        return [(path, int(name[1]), bool(name[2])) for path, name in names if name]


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
