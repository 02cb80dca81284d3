"""A communicator's point-to-point calls."""

from enum import Enum
from typing import Any, Final

import numpy as np
from numpy.typing import DTypeLike, NDArray

from . import _native, _rows
from ._arrays import Array, Given
from ._background import Pending
from ._errors import InvalidInputError
from ._native import Transfer
from ._status import MessageStatus
from ._values import dropped, encode, loader


class Wildcard(Enum):
    """Stands for any source or any tag.

    A wildcard is not a number such as -1, so that `rank - 1` cannot be a wildcard by accident.
    """

    ANY_SOURCE = "any source"
    ANY_TAG = "any tag"


ANY_SOURCE: Final = Wildcard.ANY_SOURCE
ANY_TAG: Final = Wildcard.ANY_TAG


class Messages:
    _handle: _native.Handle

    def send(self, array: Array, to: int, tag: int = 0) -> None:
        """Sends a message. Messages with the same tag arrive in order.

        A message longer than 64 KiB waits for its `receive`, so two ranks that swap such
        messages should use `send_receive` or `start_send`.
        """
        self._handle.send(array, to, tag)

    def receive(
        self,
        array: Given,
        source: int | Wildcard,
        tag: int | Wildcard = 0,
        *,
        status: MessageStatus | None = None,
    ) -> Given:
        """Fills `array` with the next message, which must be of its size. Returns `array`.

        `source` may be `ANY_SOURCE` and `tag` may be `ANY_TAG`. If a `status` is passed, it
        gets the message's source, tag and length, and the message may be shorter than the array.
        """
        if status is None:
            self._handle.receive(array, source, tag, False)
        else:
            _check(status)
            status._fill(self._handle.receive(array, source, tag, True))
        return array

    def receive_array(
        self,
        dtype: DTypeLike,
        source: int | Wildcard,
        tag: int | Wildcard = 0,
        *,
        status: MessageStatus | None = None,
    ) -> NDArray[Any]:
        """As `receive`, into a new array of whatever length the message has.

        The array is flat, unless `dtype` gives the shape of a row, as in `(numpy.float64, 3)`.
        """
        _check(status)
        like = np.empty(0, dtype)
        bits, found = self._handle.receive_new(like, source, tag)
        if status is not None:
            status._fill(found)
        return _rows.like(like, (bits, []), found[0])

    def probe(self, source: int | Wildcard, tag: int | Wildcard = 0) -> MessageStatus:
        """Waits for a message, and leaves it for the next receive with its source and tag."""
        status = MessageStatus()
        status._fill(self._handle.probe(source, tag))
        return status

    def send_receive(
        self,
        array: Array,
        to: int | None,
        out: Given,
        source: int | Wildcard | None,
        tag: int = 0,
        *,
        status: MessageStatus | None = None,
    ) -> Given:
        """Sends `array` while it receives into `out`, so ranks can swap or shift any length.

        With `None` for `to` or `source`, as at the edge of a grid, that half is left out.
        Returns `out`.
        """
        sending = None if to is None else self._handle.start_send(array, to, tag)
        if source is not None:
            self.receive(out, source, tag, status=status)
        if sending is not None:
            sending.wait()
        return out

    def send_value(self, value: object, to: int, tag: int = 0) -> None:
        """As `send`, for an object. An object that cannot be pickled fails the group."""
        self._handle.send_bytes(encode(self._handle, "send_value", value), to, tag)

    def receive_value(
        self,
        source: int | Wildcard,
        tag: int | Wildcard = 0,
        *,
        status: MessageStatus | None = None,
    ) -> Any:
        """As `receive`, for what `send_value` has sent. Returns a copy of the object.

        A message that cannot be unpickled is used up, and raises `InvalidInputError` here
        alone. The group goes on, and a `status` says who sent it.
        """
        if status is not None:
            _check(status)
        load = loader(self._handle)
        data, found = self._handle.receive_bytes(source, tag)
        if status is not None:
            status._fill(found)
        try:
            return load(data)
        except Exception as error:
            raise dropped(found[0], found[1], error) from error

    def start_send(self, array: Array, to: int, tag: int = 0) -> Transfer:
        """As `send`, in the background."""
        return self._handle.start_send(array, to, tag)

    def start_receive(
        self,
        array: Array,
        source: int | Wildcard,
        tag: int | Wildcard = 0,
        *,
        status: MessageStatus | None = None,
    ) -> Transfer:
        """As `receive`, in the background. `wait` fills in the `status`."""
        if status is not None:
            _check(status)
        return self._handle.start_receive(array, source, tag, status)

    def start_send_value(self, value: object, to: int, tag: int = 0) -> Transfer:
        """As `send_value`, in the background. The object is pickled at once."""
        return self.start_send(encode(self._handle, "send_value", value), to, tag)

    def start_receive_value(
        self,
        source: int | Wildcard,
        tag: int | Wildcard = 0,
        *,
        status: MessageStatus | None = None,
    ) -> Pending[Any]:
        """As `receive_value`, in the background."""
        _check(status)
        found = MessageStatus() if status is None else status

        def finish(flat: _rows.Flat) -> Any:
            try:
                return loader(self._handle)(flat[0].data)
            except Exception as error:
                raise dropped(found.source, found.tag, error) from error

        return Pending(self._handle.start_receive_bytes(source, tag, found), finish)


def _check(status: object) -> None:
    """Call this before the receive, or a bad `status` would lose the message that it took."""
    if not (status is None or isinstance(status, MessageStatus)):
        raise InvalidInputError("status must be an allhands.MessageStatus")
