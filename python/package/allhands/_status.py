"""`MessageStatus`, in which a receive or a probe reports a message's source, tag and length."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import DTypeLike


@dataclass(kw_only=True)
class MessageStatus:
    """Where a message came from, and how long it is. Pass one as a receive's `status`."""

    __module__ = "allhands"

    source: int = 0
    tag: int = 0
    nbytes: int = 0

    def count(self, dtype: DTypeLike) -> int:
        """The message's length in items of `dtype`."""
        return self.nbytes // np.dtype(dtype).itemsize

    def _fill(self, found: tuple[int, int, int]) -> None:
        self.source, self.tag, self.nbytes = found
