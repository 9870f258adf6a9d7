"""What a supervisor starts in place of a program: it has a `Machines` fork that, and lives and dies with the fork."""

import json
import os
import signal
import socket
import sys

if __name__ == "__main__":
    link = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    link.connect(sys.argv[1])
    socket.send_fds(link, [json.dumps(dict(os.environ)).encode()], [1, 2])
    signal.signal(signal.SIGTERM, lambda *_: link.send(b"drain"))
    status = int(link.recv(16) or 1)
    if status < 0:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        os.kill(os.getpid(), -status)
    sys.exit(status)
