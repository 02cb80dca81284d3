"""A process group for torchft, in the place of its `ProcessGroupGloo`.

manager = torchft.Manager(pg=allhands.torchft.ProcessGroupAllhands(), ...)
"""

from datetime import timedelta

from torch.distributed import ProcessGroup, Store
from torchft.process_group import ProcessGroupWrapper

from ._errors import Error, RankLeftError, RankLostError
from .torch._group import Group
from .torch._member import Member
from .torch._rendezvous import Rendezvous

__all__ = ["ProcessGroupAllhands"]


class ProcessGroupAllhands(ProcessGroupWrapper):
    """Forms a new allhands group for each quorum. `timeout` is for that, and for each call."""

    def _create_pg(self, store: Store, rank: int, world_size: int) -> ProcessGroup:
        group = Group(store, rank, world_size, self._timeout, ["cpu", "cuda"])
        group.use(_Replica(Rendezvous(store, world_size, self._timeout).join(rank)))
        return group

    def getBackendName(self) -> str:
        return "torchft-allhands"

    def set_timeout(self, timeout: timedelta) -> None:
        super().set_timeout(timeout)
        if self._pg is not None:
            self._pg.set_timeout(timeout)

    def shutdown(self) -> None:
        if self._pg is not None:
            self._pg.shutdown()
        super().shutdown()


class _Replica(Member):
    def explained(self, error: Error) -> Error:
        """With the words by which code that was written for Gloo knows a lost peer."""
        if isinstance(error, RankLostError | RankLeftError):
            return type(error)(f"Connection closed by peer: {error}", error.ranks)
        return error
