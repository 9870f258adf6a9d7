"""Hosts on one machine with a delay between them: network namespaces whose TUN devices are joined by a relay.

It needs no `netem`, which some kernels lack. Nothing outside the new namespaces is changed, and none has a route out.
"""

import fcntl
import os
import select
import socket
import struct
import subprocess
import threading
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress

_TUNSETIFF, _IFF_TUN, _IFF_NO_PI = 0x400454CA, 0x0001, 0x1000
#: Large packets, as on loopback, keep the relay's own cost small.
_MTU = 65_000


def _namespace() -> int:
    return os.open("/proc/thread-self/ns/net", os.O_RDONLY)


@contextmanager
def _returning() -> Iterator[None]:
    """Puts this thread back into its network namespace afterwards."""
    home = _namespace()
    try:
        yield
    finally:
        os.setns(home, os.CLONE_NEWNET)
        os.close(home)


class Host:
    """A network namespace. All packets for the other hosts come out of `device`."""

    def __init__(self, number: int) -> None:
        self.address = f"192.0.2.{number + 1}"
        with _returning():
            os.unshare(os.CLONE_NEWNET)
            self._namespace = _namespace()
            self.device = os.open("/dev/net/tun", os.O_RDWR | os.O_NONBLOCK)
            fcntl.ioctl(self.device, _TUNSETIFF, struct.pack("16sH22x", b"relay", _IFF_TUN | _IFF_NO_PI))
            commands = f"link set lo up\naddress add {self.address}/24 dev relay\nlink set relay mtu {_MTU} up\n"
            # Linux's default. BBR, which some hosts have instead, spreads a burst over milliseconds.
            commands += "route replace 192.0.2.0/24 dev relay congctl cubic\n"
            subprocess.run(["ip", "-batch", "-"], input=commands, text=True, check=True)

    @contextmanager
    def entered(self) -> Iterator[None]:
        """Processes that this thread starts meanwhile are on this host."""
        with _returning():
            os.setns(self._namespace, os.CLONE_NEWNET)
            yield

    def close(self) -> None:
        os.close(self.device)
        os.close(self._namespace)


def _relay(hosts: list[Host], delay: float, stop: int) -> None:
    """Hands each IPv4 packet to its destination `delay` seconds after it was sent, until `stop` can be read."""
    devices = {socket.inet_aton(host.address): host.device for host in hosts}
    in_flight: deque[tuple[float, int, bytes]] = deque()
    while True:
        # `select` takes microseconds, where `poll` and `epoll` round up to milliseconds.
        patience = max(in_flight[0][0] - time.monotonic(), 0) if in_flight else None
        readable = select.select([stop, *devices.values()], [], [], patience)[0]
        if stop in readable:
            return
        for device in readable:
            with suppress(BlockingIOError):
                while packet := os.read(device, _MTU):
                    if packet[0] >> 4 == 4 and (destination := devices.get(packet[16:20])) is not None:
                        in_flight.append((time.monotonic() + delay, destination, packet))
        while in_flight and in_flight[0][0] <= time.monotonic():
            os.write(*in_flight.popleft()[1:])


@contextmanager
def network(count: int, delay: float) -> Iterator[list[Host]]:
    """So many hosts, with `delay` seconds each way between any two."""
    hosts, stop = [Host(number) for number in range(count)], os.eventfd(0)
    relay = threading.Thread(target=_relay, args=(hosts, delay, stop), daemon=True)
    relay.start()
    try:
        yield hosts
    finally:
        os.eventfd_write(stop, 1)
        relay.join()
        os.close(stop)
        for host in hosts:
            host.close()
