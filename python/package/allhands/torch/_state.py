"""The objects whose state a training keeps, and the file in which a checkpoint holds that state."""

import zipfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any, Protocol

import torch

from .._errors import InvalidInputError, MismatchError


class Stateful(Protocol):
    def state_dict(self) -> Any: ...
    def load_state_dict(self, state: Any, /) -> object: ...


class Scheduler(Stateful, Protocol):
    def step(self) -> object: ...


def state_of(parts: dict[str, Stateful], optimizer: object) -> dict[str, Any]:
    states = {name: it.state_dict() for name, it in parts.items()}
    return states | {"optimizer_class": type(optimizer).__name__}


def load_state(
    parts: dict[str, Stateful], optimizer: object, state: dict[str, Any]
) -> None:
    check_names("the training", [*parts, "optimizer_class"], state)
    check_optimizer(optimizer, state)
    for name, part in parts.items():
        part.load_state_dict(state[name])


def check_optimizer(optimizer: object, state: dict[str, Any]) -> None:
    ours, theirs = type(optimizer).__name__, state["optimizer_class"]
    if ours != theirs:
        raise MismatchError(
            f"the optimizer is {ours}, but the state is that of {theirs}"
        )


def check_names(subject: str, ours: Iterable[str], theirs: Iterable[str]) -> None:
    ours, theirs = set(ours), set(theirs)
    if ours != theirs:
        raise MismatchError(
            f"{subject} differs from the state that it is to take: only {subject} has "
            f"{sorted(ours - theirs)[:5]}, and only that state has {sorted(theirs - ours)[:5]}"
        )


def write(folder: Path, state: dict[str, Any]) -> None:
    torch.save(state, folder / "state.pt")


def read(folder: Path) -> Any:
    path = folder / "state.pt"
    # PyTorch writes a checksum for each tensor, unless it is told not to, but does not verify it.
    with zipfile.ZipFile(path) as archive:
        if torch.serialization.get_crc32_options() and archive.testzip():
            raise InvalidInputError(f"{path} is damaged")
    # A scheduler's state, or the caller's, may hold any object.
    return torch.load(path, "cpu", weights_only=False)
