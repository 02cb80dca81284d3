"""The state that a compressed sum keeps from one call to the next."""

from typing import Any, Literal, TypeAlias, get_args

import numpy as np
from numpy.typing import NDArray

from ._errors import InvalidInputError

Compression: TypeAlias = Literal["bf16", "int8", "int4"]

# The version of the format of a pickled compressor, and of the DDP hook's saved state.
STATE_FORMAT = 1


def check_compression(compression: object) -> None:
    if compression not in (names := get_args(Compression)):
        raise InvalidInputError(
            f"the compression must be one of {', '.join(names)}, not {compression!r}"
        )


def check_format(state: dict[str, Any]) -> None:
    if (found := state.get("format")) != STATE_FORMAT:
        raise InvalidInputError(
            f"the saved state has format {found!r}, but this release reads only {STATE_FORMAT}"
        )


class Compressor:
    """A lossy format for `all_reduce`, and the rounding error of one array's sums so far.

    Each sum adds that error back before it rounds, so the errors of repeated sums cancel.
    Give each array its own compressor, and keep the compressor from one call to the next. A
    compressor can be pickled.
    """

    __module__ = "allhands"

    def __init__(self, compression: Compression) -> None:
        check_compression(compression)
        self._compression = compression
        self._residual: NDArray[np.float32] = np.zeros(0, np.float32)

    @property
    def compression(self) -> Compression:
        """The name of the lossy format."""
        return self._compression

    def _residual_for(self, array: object) -> NDArray[np.float32]:
        if self._residual.size == 0 and isinstance(array, np.ndarray):
            self._residual = np.zeros(array.size, np.float32)
        return self._residual

    def __getstate__(self) -> dict[str, Any]:
        return {
            "format": STATE_FORMAT,
            "compression": self._compression,
            "residual": self._residual.tobytes(),
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        check_format(state)
        self._compression = state["compression"]
        self._residual = np.frombuffer(state["residual"], np.float32).copy()

    def __repr__(self) -> str:
        return f"allhands.Compressor({self._compression!r})"
