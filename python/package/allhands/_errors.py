"""The exceptions: one class for each of the Rust crate's error kinds.

The extension looks these classes up by name, so each name must match its error kind.
"""

from collections.abc import Iterable

from . import _native


class Error(RuntimeError):
    """A failure. Its text names the call that failed and the cause."""

    __module__ = "allhands"

    ranks: list[int]
    """The ranks at fault, ascending and in the world's numbering, even in a sub-group.

    For a mismatch these are the ranks outside the largest set of ranks that agree, or all the
    ranks that disagree if there is a tie. The list is empty when no rank is to blame.
    """

    def __init__(self, text: str, ranks: Iterable[int] = ()) -> None:
        super().__init__(text)
        self.ranks = list(ranks)

    @property
    def recoverable(self) -> bool:
        """Whether `recover` can help: a rank, a link or the coordinator was lost, or a rank left,
        aborted or came too late.

        It cannot help with a bug, such as a `MismatchError`, which the next group would meet
        again. So a loop that recovers must raise the other errors, or it may never end.
        """
        return any(_native.is_recoverable(it.__name__) for it in type(self).__mro__)

    def __init_subclass__(cls) -> None:
        # Tracebacks and pickles should have the public name.
        if cls.__module__ == __name__:
            cls.__module__ = "allhands"


class ConfigError(Error, ValueError):
    """A setting is malformed, out of range or at odds with another."""


class InvalidInputError(Error, ValueError):
    """A rank passed an argument that no call could honour."""


class JoinError(Error):
    """The group did not form, or it refused this rank."""


class RankLostError(Error):
    """A rank died or fell silent."""


class RankLeftError(Error):
    """A rank left the group without making this call."""


class LinkLostError(Error):
    """The link between two live ranks broke."""


class CoordinatorLostError(Error):
    """The coordinator died or fell silent."""


class AbortedError(Error):
    """A rank aborted, was interrupted, or let an exception escape."""


class MismatchError(Error):
    """Ranks made different calls at the same point."""


class TimeoutError(Error):
    """A live rank did not make its call in time."""


class UnsupportedError(Error):
    """This communicator cannot make such a call."""


class CancelledError(Error):
    """The program cancelled this receive. The group goes on."""


class NoRecipientError(Error):
    """A request was sent to an actor that is not there. Only Rust's `Group` actor sends requests."""


class OverloadedError(Error):
    """A queue of requests was full. Only Rust's `Group` actor sends requests."""


def describe(exception: BaseException) -> str:
    """The exception's class and text, as in the last line of a traceback."""
    name = type(exception).__name__
    return f"{name}: {exception}" if str(exception) else name


def describe_failure(
    exception: BaseException | None, is_federated: bool = False
) -> str | None:
    """As `describe`, but `None` for no exception and for a `SystemExit` that means success.

    Other federated parties get only the class, since the text may quote a row.
    """
    if exception is None or isinstance(exception, SystemExit) and not exception.code:
        return None
    return type(exception).__name__ if is_federated else describe(exception)
