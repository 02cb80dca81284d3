"""The figures of a process group's calls."""

import torch.distributed as dist

from .._communicator import Communicator
from .._errors import UnsupportedError
from .._stats import Stats
from ._group import Group


def stats(group: dist.ProcessGroup | None = None) -> Stats:
    """This rank's totals and last calls in `group`, or else in the default group.

    Each sub-group has figures of its own. After a recovery or an admission, they begin at zero.
    """
    group = dist.group.WORLD if group is None else group
    if not isinstance(group, Group):
        raise UnsupportedError(
            'stats needs a process group of the "allhands" backend that this rank is in'
        )
    return Communicator(group.member.joined.handle).stats()
