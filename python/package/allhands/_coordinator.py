"""The coordinator, for programs that start their ranks themselves."""

from typing import Self

from . import _native, _settings


class Coordinator:
    """Forms a group and watches it, from a thread of this process. It carries no payload.

    Ranks pass its `address` to `join` as `coordinator`. To listen beyond loopback it needs a
    `token` or TLS. Settings are as for `join`.
    """

    def __init__(
        self,
        world_size: int,
        listen: str = "127.0.0.1:0",
        **settings: _settings.Setting,
    ) -> None:
        layers = _settings.layers(_native.ambient_variables(), settings)
        self._running = _native.Coordinator(world_size, listen, layers, in_a_rank=False)

    @property
    def address(self) -> str:
        """The `host:port` that it listens on, with the port that it got."""
        return self._running.address

    def close(self) -> None:
        """Stops the coordinator. A group that is still running gets a `CoordinatorLostError`."""
        self._running.stop()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
