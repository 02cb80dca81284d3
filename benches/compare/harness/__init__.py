"""Measures allhands beside its peers. benches/compare/README.md describes the method."""


class HarnessError(Exception):
    """A failure that the user should read as a message, not as a traceback."""
