"""The `reknit` command."""

import signal
import sys

from reknit import _native


def main() -> int:
    # Python's handler would only set a flag, which nothing reads until the command has ended.
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    return _native.main(["reknit", *sys.argv[1:]], [sys.executable, "-m", "reknit"])


if __name__ == "__main__":
    sys.exit(main())
