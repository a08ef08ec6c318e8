"""Refuses Python's connections to anything but the run's own processes, and its questions to DNS.

The system may refuse them too. But only Python knows the name that the program asked for, and some systems cannot.
"""

from __future__ import annotations

import _socket
import contextlib
import errno
import functools
import os
import signal
import socket
from collections.abc import Callable, Iterator
from typing import Any

from ..patches import Patches
from ..protocol import Plan
from . import addresses
from .addresses import Address
from .writable import Writable

REFUSED = "Connection refused by safegrad"
# For each method of a socket that takes an address: the fewest arguments with which the last one is that.
ADDRESSED = {"connect": 1, "sendto": 2, "sendmsg": 4}
SIGNALS = (
    signal.SIGALRM,
    signal.SIGCHLD,
    signal.SIGHUP,
    signal.SIGPROF,
    signal.SIGTERM,
    signal.SIGUSR1,
    signal.SIGUSR2,
)
LOOKUPS = ("getaddrinfo", "gethostbyname", "gethostbyname_ex", "gethostbyaddr")


class NetworkGuard:
    def __init__(self, plan: Plan, writable: Writable) -> None:
        self.writable = writable
        self.notes = writable.notes
        self.is_monitored = "monitor" in plan["confinement"]
        self.has_own_loopback = "loopback" in plan["confinement"]

    def install(self, patches: Patches) -> None:
        for name, count in ADDRESSED.items():
            patches.replace(socket.socket, name, self._addressing(getattr(socket.socket, name), count))
        patches.replace(socket.socket, "connect_ex", self._trying(socket.socket.connect_ex))
        if not self.is_monitored:
            for name in ("bind", "listen"):
                patches.replace(socket.socket, name, self._binding(getattr(socket.socket, name)))
        for name in LOOKUPS:
            # `socket.getaddrinfo` calls that of `_socket`, under whatever name it was imported.
            owner = _socket if name == "getaddrinfo" else socket
            patches.replace(owner, name, self._looking_up(getattr(owner, name)))

    def _addressing(self, method: Callable[..., Any], count: int) -> Callable[..., Any]:
        @functools.wraps(method)
        def checked(sock: socket.socket, *args: Any) -> Any:
            address = self._to_check(sock, args[-1]) if len(args) >= count else None
            if address and not self._is_open_to_run(address):
                self.notes.add("connection", addresses.shown(address))
                raise ConnectionRefusedError(errno.ECONNREFUSED, f"{REFUSED}: {addresses.shown(address)}")
            with _signals_held(is_needed=self.is_monitored and method.__name__ == "connect"):
                return method(sock, *args)

        return checked

    def _trying(self, method: Callable[..., int]) -> Callable[..., int]:
        @functools.wraps(method)
        def checked(sock: socket.socket, *args: Any) -> int:
            address = self._to_check(sock, args[-1]) if args else None
            if not address or self._is_open_to_run(address):
                with _signals_held(is_needed=self.is_monitored):
                    return method(sock, *args)
            # On this machine, that is how a launcher asks whether a port is free.
            if not addresses.is_here(address):
                self.notes.add("connection", addresses.shown(address))
            return errno.ECONNREFUSED

        return checked

    def _binding(self, method: Callable[..., None]) -> Callable[..., None]:
        @functools.wraps(method)
        def noting(sock: socket.socket, *args: Any) -> None:
            method(sock, *args)
            if address := _address(sock, sock.getsockname()):
                self.notes.add("bound", _local_name(address))

        return noting

    def _looking_up(self, function: Callable[..., Any]) -> Callable[..., Any]:
        is_reverse = function.__name__ == "gethostbyaddr"

        @functools.wraps(function)
        def checked(host: Any, *args: Any, **kwargs: Any) -> Any:
            name = os.fsdecode(host) if isinstance(host, (str, bytes)) else ""
            needs_no_lookup = addresses.number_of(name) is not None and not is_reverse
            if needs_no_lookup or addresses.is_this_machine(name):
                return function(host, *args, **kwargs)
            self.notes.add("connection", name)
            raise socket.gaierror(socket.EAI_NONAME, f"{REFUSED}: {name}")

        return checked

    def _to_check(self, sock: socket.socket, given: Any) -> Address | None:
        """A data loader connects to a Unix socket for each tensor, and the monitor checks those."""
        return None if self.is_monitored and sock.family == socket.AF_UNIX else _address(sock, given)

    def _is_open_to_run(self, address: Address) -> bool:
        if not addresses.is_here(address):
            return False
        # The monitor sees who listens, also where that is a C library.
        if self.is_monitored or self.notes.has("bound", _local_name(address)):
            return True
        if isinstance(address, str) and (self.writable.has(address) or addresses.is_service(address)):
            return True
        return self.has_own_loopback and bool(addresses.sockets_at(address))


@contextlib.contextmanager
def _signals_held(is_needed: bool) -> Iterator[None]:
    """Python takes a `connect` that a signal interrupts to be under way. One that waits for the monitor is not.

    A data loader connects to a worker for each tensor, and gets a SIGCHLD whenever another worker ends.
    """
    if not is_needed:
        yield
        return
    held = signal.pthread_sigmask(signal.SIG_BLOCK, SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, held)


def _address(sock: socket.socket, given: Any) -> Address | None:
    """None for one that leads to no process, or that the socket will itself find fault with."""
    if sock.family == socket.AF_UNIX and isinstance(given, (str, bytes, bytearray)):
        name = os.fsencode(given) if isinstance(given, str) else bytes(given)
        if name.startswith(b"\0"):
            return addresses.abstract(name)
        return os.path.realpath(os.fsdecode(name))
    is_internet = sock.family in (socket.AF_INET, socket.AF_INET6)
    if is_internet and isinstance(given, tuple) and len(given) > 1 and isinstance(given[0], (str, bytes)):
        return os.fsdecode(given[0]), given[1]
    return None


def _local_name(address: Address) -> str:
    return address if isinstance(address, str) else str(address[1])
