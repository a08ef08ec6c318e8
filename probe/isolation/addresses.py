"""Tells where an address leads: to another machine, or to which sockets of this one. Nothing here uses the network."""

from __future__ import annotations

import contextlib
import ipaddress
import os
import socket
from functools import cache
from typing import Union

from .gates import real
from .writable import is_within_any

# A host and a port, the path of a Unix socket, or `@` and the name of an abstract one.
Address = Union[tuple[str, int], str]  # noqa: UP007

DNS_PORT = 53
RESOLVERS = ("/run/systemd/resolve", "/run/avahi-daemon")
# The C library asks these who the user is, and CUDA asks the others for its devices.
SERVICES = (
    "/run/nscd",
    "/run/nslcd",
    "/run/samba/winbindd",
    "/run/systemd/userdb",
    "/var/lib/sss/pipes",
    "/run/nvidia-persistenced",
    "/run/nvidia-fabricmanager",
    os.environ.get("CUDA_MPS_PIPE_DIRECTORY") or "/tmp/nvidia-mps",
)
TCP_LISTENING = "0A"  # in /proc/net/tcp


def abstract(name: bytes) -> str:
    """As /proc/net/unix spells it."""
    return os.fsdecode(name).replace("\0", "@")


def shown(address: Address) -> str:
    if isinstance(address, str):
        return address
    host, port = address
    host = str(number_of(host) or host)
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def number_of(host: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    """The IP address that a host's text spells. None if it is a name, such as `example.org`."""
    try:
        number = ipaddress.ip_address(host)
    except ValueError:
        return None
    return getattr(number, "ipv4_mapped", None) or number


def is_here(address: Address) -> bool:
    return isinstance(address, str) or is_this_machine(address[0])


def is_this_machine(host: str) -> bool:
    number = number_of(host)
    if number is None:
        return _is_own_name(host)
    if number.is_loopback or number.is_unspecified:
        return True
    if number.is_multicast or number.is_reserved:
        return False
    # A socket can be bound only to an address of this machine.
    family = socket.AF_INET if number.version == 4 else socket.AF_INET6
    with contextlib.suppress(OSError), contextlib.closing(socket.SocketType(family, socket.SOCK_DGRAM)) as trial:
        trial.bind((str(number), 0))
        return True
    return False


def _is_own_name(host: str) -> bool:
    """A launcher gives its ranks the machine's name, with its domain or without."""
    first = host.lower().partition(".")[0]
    return first in ("", "localhost", socket.gethostname().lower().partition(".")[0])


def is_service(path: str) -> bool:
    return is_within_any(path, SERVICES)


def is_resolver(address: Address) -> bool:
    if isinstance(address, str):
        return is_within_any(address, RESOLVERS)
    return address[1] == DNS_PORT


@cache
def needs_resolver() -> bool:
    """Whether only DNS knows this machine's name, by which ranks find each other."""
    name = socket.gethostname()
    return not any(name in row[1:] and not row[0].startswith("#") for row in _rows("/etc/hosts"))


def sockets_at(address: Address) -> set[str]:
    """The inodes of the sockets that listen at an address of this machine."""
    if isinstance(address, str):
        return {row[6] for row in _rows("/proc/net/unix") if " ".join(row[7:]) == address}
    ending = f":{address[1]:04X}"
    rows = [*_tcp_servers(), *_rows("/proc/net/udp"), *_rows("/proc/net/udp6")]
    return {row[9] for row in rows if row[1].endswith(ending)}


def tcp_servers() -> set[str]:
    """The inodes of all that listen on this machine."""
    return {row[9] for row in _tcp_servers()}


def _tcp_servers() -> list[list[str]]:
    return [row for row in (*_rows("/proc/net/tcp"), *_rows("/proc/net/tcp6")) if row[3] == TCP_LISTENING]


def sockets_of(pid: int) -> set[str]:
    """The inodes of those that a process has open."""
    inodes = set()
    with contextlib.suppress(OSError):
        for descriptor in real.listdir(f"/proc/{pid}/fd"):
            with contextlib.suppress(OSError):
                kind, _, inode = real.readlink(f"/proc/{pid}/fd/{descriptor}").partition(":")
                if kind == "socket":
                    inodes.add(inode.strip("[]"))
    return inodes


def _rows(path: str) -> list[list[str]]:
    with contextlib.suppress(OSError), real.open_file(path, "rb") as stream:
        return [os.fsdecode(line).split() for line in stream]
    return []
