"""How the ranks of a process group find each other, through torch's store."""

import ipaddress
import os
import secrets
import socket
from contextlib import suppress
from datetime import timedelta
from pathlib import Path
from typing import Any

from reknit import _native
from reknit._errors import UsageError

#: Under `reknit run`, rank 0 serves the store. If that ended with its group, a rank that is quick to make the next one
#: would connect to it just before. So the first is kept, as torchrun keeps its own.
_kept_store: list[Any] = []


def connect(store: Any, name: str, rank: int, names: list[str], timeout: timedelta) -> _native.FixedGroup:
    if os.environ.get("REKNIT_COORDINATOR") and not _kept_store:
        _kept_store.append(store)
    # A store may outlive a group, and then serve another of the same name.
    generation = store.add(f"reknit/generation/{rank}", 1)

    def share(topic: str, own: bytes) -> list[bytes]:
        store.set(f"reknit/{generation}/{topic}/{rank}", own)
        return [store.get(f"reknit/{generation}/{topic}/{other}") for other in range(len(names))]

    is_local = len(set(share("network", _network()))) == 1
    # Without a token file, whoever can read the store may take part, as with torch's own backends.
    token_file = os.environ.get("REKNIT_TOKEN_FILE")
    token = Path(token_file).read_bytes() if token_file else share("token", secrets.token_hex().encode())[0]
    if not token.strip():
        raise UsageError(f"the token file {token_file} is empty")
    tls = os.environ.get("REKNIT_TLS", "").lower() in ("1", "true", "yes", "on")
    group = _native.FixedGroup(rank, os.environ.get("REKNIT_TRANSPORT") or "auto", timeout, token, tls)
    address = os.environ.get("REKNIT_ADVERTISE") or ("127.0.0.1" if is_local else _own_address(store))
    group.connect(name, list(zip(names, share("endpoint", group.listen(address)), strict=True)))
    return group


def _network() -> bytes:
    """Equal for processes that reach each other on loopback."""
    try:
        return Path("/proc/sys/kernel/random/boot_id").read_bytes() + os.readlink("/proc/self/ns/net").encode()
    except OSError:
        return socket.gethostname().encode()


def _own_address(store: Any) -> str:
    """The address from which this host reaches the store, or else that of its own name."""
    while hasattr(store, "underlying_store"):
        store = store.underlying_store
    for host in (getattr(store, "host", None), socket.gethostname()):
        with suppress(OSError):
            for family, kind, _, _, remote in socket.getaddrinfo(host, 9, type=socket.SOCK_DGRAM) if host else []:
                # Connecting a datagram socket only picks a route. Nothing is sent.
                with socket.socket(family, kind) as probe:
                    probe.connect(remote)
                    address: str = probe.getsockname()[0]
                if not ipaddress.ip_address(address).is_loopback:
                    return address
    raise UsageError("cannot tell at which address the other hosts reach this one; set REKNIT_ADVERTISE to it")
