"""Hosts on one machine, as network namespaces. A relay gives their links a delay, or `tbf` gives them a rate.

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

INTERFACE = "uplink"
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
    """A network namespace, whose way to the other hosts is its `INTERFACE`."""

    def __init__(self, number: int) -> None:
        self.address = f"192.0.2.{number + 1}"
        with _returning():
            os.unshare(os.CLONE_NEWNET)
            self._namespace = _namespace()

    def run(self, *command: str) -> None:
        with self.entered():
            subprocess.run(command, check=True)

    def add_tunnel(self) -> int:
        """Makes the interface a TUN device, and returns the descriptor from which its packets can be read."""
        with self.entered():
            device = os.open("/dev/net/tun", os.O_RDWR | os.O_NONBLOCK)
            fcntl.ioctl(device, _TUNSETIFF, struct.pack("16sH22x", INTERFACE.encode(), _IFF_TUN | _IFF_NO_PI))
        return device

    def add_cable(self, other: "Host") -> None:
        """Makes the interfaces of both hosts the ends of a veth pair."""
        there = f"/proc/{os.getpid()}/fd/{other._namespace}"
        self.run("ip", "link", "add", "name", INTERFACE, "type", "veth", "peer", "name", INTERFACE, "netns", there)

    def bring_up(self, mtu: int) -> None:
        self.run("ip", "link", "set", "lo", "up")
        self.run("ip", "address", "add", f"{self.address}/24", "dev", INTERFACE)
        self.run("ip", "link", "set", INTERFACE, "mtu", str(mtu), "up")
        # Linux's default. BBR, which some hosts have instead, spreads a burst over milliseconds.
        self.run("ip", "route", "replace", "192.0.2.0/24", "dev", INTERFACE, "congctl", "cubic")

    @contextmanager
    def entered(self) -> Iterator[None]:
        """Processes that this thread starts meanwhile are on this host."""
        with _returning():
            os.setns(self._namespace, os.CLONE_NEWNET)
            yield

    def close(self) -> None:
        os.close(self._namespace)


def _relay(devices: dict[bytes, int], delay: float, stop: int) -> None:
    """Hands each IPv4 packet to its destination `delay` seconds after it was sent, until `stop` can be read."""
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
    devices = {socket.inet_aton(host.address): host.add_tunnel() for host in hosts}
    for host in hosts:
        host.bring_up(_MTU)
    relay = threading.Thread(target=_relay, args=(devices, delay, stop), daemon=True)
    relay.start()
    try:
        yield hosts
    finally:
        os.eventfd_write(stop, 1)
        relay.join()
        for descriptor in (stop, *devices.values()):
            os.close(descriptor)
        for host in hosts:
            host.close()


@contextmanager
def limited_pair(rate: float) -> Iterator[list[Host]]:
    """Two hosts, with a link that carries `rate` bits a second each way, in jumbo frames."""
    hosts = [Host(0), Host(1)]
    try:
        hosts[0].add_cable(hosts[1])
        for host in hosts:
            host.bring_up(9000)
            # The bucket holds one of TCP's largest packets, and the queue is so long that none is dropped.
            limits = ["rate", f"{rate:.0f}bit", "burst", "72kb", "limit", "32mb"]
            host.run("tc", "qdisc", "add", "dev", INTERFACE, "root", "tbf", *limits)
        yield hosts
    finally:
        for host in hosts:
            host.close()
