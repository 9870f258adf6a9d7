"""The `reknit` command."""

import signal
import sys

from reknit import _device, _native


def main() -> int:
    # Python's handler would only set a flag, which nothing reads until the command has ended.
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    if {"doctor", "bench"} & set(sys.argv[1:4]):
        _device.name_torchs_nccl()
    return _native.main(["reknit", *sys.argv[1:]], [sys.executable, "-m", "reknit"])


if __name__ == "__main__":
    sys.exit(main())
