"""The `fulmen` command, which is also `python -m fulmen`."""

import signal
import sys

from . import _native
from ._nvidia import use_installed_wheels


def main() -> int:
    """Runs the command line, and returns its exit code."""
    # The command handles Ctrl-C itself. Python's handler would add a KeyboardInterrupt to that.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    use_installed_wheels()
    return _native.main(["fulmen", *sys.argv[1:]])


if __name__ == "__main__":
    sys.exit(main())
