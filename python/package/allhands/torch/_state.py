"""The objects whose state a training keeps, and the file in which a checkpoint holds that state."""

import zipfile
from collections.abc import Iterable
from pathlib import Path
from typing import IO, Any, Protocol

import torch

from .._errors import InvalidInputError, MismatchError


class Stateful(Protocol):
    def state_dict(self) -> Any: ...
    def load_state_dict(self, state: Any, /) -> object: ...


class Scheduler(Stateful, Protocol):
    def step(self) -> object: ...


class Frozen:
    """Which of a model's parameters are not trained. The model's own state dictionary leaves that out."""

    def __init__(self, model: torch.nn.Module) -> None:
        self._parameters = list(model.parameters())

    def state_dict(self) -> list[bool]:
        return [not it.requires_grad for it in self._parameters]

    def load_state_dict(self, state: list[bool]) -> None:
        for parameter, is_frozen in zip(self._parameters, state, strict=True):
            parameter.requires_grad_(not is_frozen)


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
    with (folder / "state.pt").open("rb") as file:
        verify(file, file.name)
    # A scheduler's state, or the caller's, may hold any object.
    return torch.load(file.name, "cpu", weights_only=False)


def verify(saved: IO[bytes], path: str) -> None:
    """Raises an error if what `torch.save` has written is damaged.

    `torch.save` writes a checksum for each tensor, unless it is told not to. `torch.load` ignores it.
    """
    try:
        with zipfile.ZipFile(saved) as archive:
            has_checksums = torch.serialization.get_crc32_options()
            is_damaged = has_checksums and archive.testzip() is not None
    except zipfile.BadZipFile:
        is_damaged = True
    if is_damaged:
        raise InvalidInputError(f"{path} is damaged")
