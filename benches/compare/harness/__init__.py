"""Measures allhands beside its peers. docs/performance.md describes the method."""


class HarnessError(Exception):
    """A failure that the user should read as a message, not as a traceback."""
