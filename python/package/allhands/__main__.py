"""The `allhands` command."""

import signal
import sys

from . import _native


def main() -> int:
    # Undo Python's own settings, which the command and its ranks should not inherit.
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
    own_command = [sys.executable, "-P", "-m", "allhands"]
    return _native.run_command(["allhands", *sys.argv[1:]], own_command)


if __name__ == "__main__":
    sys.exit(main())
