"""Allows or refuses each system call by which a run changes a file or reaches an address.

It runs outside the run, and so sees what Python never does: the calls of C libraries, such as h5py and gRPC, and those
of other programs, such as `rm` and `curl`. It stops accidents. A program that wants to can change a call's arguments
after they have been read.
"""

from __future__ import annotations

import ctypes
import errno
import os
import socket
import struct
from collections.abc import Callable, Iterator

from ..protocol import Plan
from . import addresses
from .addresses import Address
from .gates import real
from .seccomp import CallListener, Paused
from .system_calls import CALLS, OPEN_FLAGS, WRITE_FLAGS, Effect, PathArgument
from .writable import Writable

# From linux/fcntl.h.
CURRENT_FOLDER = -100
NO_FOLLOW = 0x100
FOLLOW = 0x400
LONGEST_PATH = 4096
LONGEST_ADDRESS = 128
MESSAGE_SIZE = 64  # of a `struct mmsghdr`
MOST_MESSAGES = 1024
# These mean another file to each process.
OWN_NAMES = {
    "/proc/self": "",
    "/proc/thread-self": "",
    "/dev/fd": "/fd",
    "/dev/stdin": "/fd/0",
    "/dev/stdout": "/fd/1",
    "/dev/stderr": "/fd/2",
}


class Monitor:
    def __init__(self, listener: CallListener, plan: Plan, processes: Callable[[], list[int]]) -> None:
        """`processes` lists those of the run."""
        self.listener = listener
        self.writable = Writable(plan)
        self.notes = self.writable.notes
        self.allows_network = plan["allows_network"]
        self.processes = processes

    def answer_one(self) -> None:
        paused = self.listener.next()
        if paused is None:
            return
        try:
            error = next(filter(None, self._errors(paused)), 0)
        except (OSError, OverflowError, ValueError, struct.error):
            # The arguments cannot be read, so nothing shows that the call is harmless.
            error = errno.EACCES
        self.listener.answer(paused, error)

    def _errors(self, paused: Paused) -> Iterator[int]:
        """0 for each path or address that is allowed."""
        paths = CALLS[paused.name].paths
        for argument in paths:
            yield self._error_for_path(paused, argument)
        if not paths and not self.allows_network:
            for address in _addresses(paused):
                yield self._error_for_address(paused, address)

    def _error_for_path(self, paused: Paused, argument: PathArgument) -> int:
        effect = _effect(paused, argument)
        if effect is None:
            return 0
        path = _resolved(paused, argument, follows=effect != "create" and _follows(paused, argument))
        may_create = effect in ("create", "replace")
        is_allowed = self.writable.claim(path) if may_create else self.writable.has(path)
        if is_allowed or _has_no_name(path):
            if effect == "remove":
                self.writable.release(path)
            return 0

        # A call that would change nothing fails as it would anyway. `mkdir -p` and `rm -f` count on that.
        exists = os.path.lexists(path)
        if exists and effect == "create":
            return errno.EEXIST
        if not exists and not may_create:
            return errno.ENOENT
        # Python does without its bytecode, and nobody needs to hear of that.
        if "__pycache__" not in path:
            self.notes.add("write", path)
        return errno.EACCES

    def _error_for_address(self, paused: Paused, address: Address) -> int:
        if addresses.is_resolver(address):
            if addresses.needs_resolver():
                return 0
            self._note_lookup(_program(paused.thread))
        elif self._is_open_to_run(address):
            return 0
        else:
            self.notes.add("connection", addresses.shown(address))
        return errno.ECONNREFUSED

    def _note_lookup(self, program: str) -> None:
        """torch asks for the name of each process that joins its store, only for its log, and does without."""
        has_store = program.startswith("python") and self._holds_any(addresses.tcp_servers())
        if not has_store:
            self.notes.add("lookup", program)

    def _holds_any(self, sockets: set[str]) -> bool:
        return any(sockets & addresses.sockets_of(pid) for pid in self.processes())

    def _is_open_to_run(self, address: Address) -> bool:
        """An address at which nobody listens is open too, since a rank tries it until its peer is there."""
        if isinstance(address, str) and (self.writable.has(address) or addresses.is_service(address)):
            return True
        if not addresses.is_here(address):
            return False
        listening = addresses.sockets_at(address)
        if isinstance(address, str) and not listening:
            # The socket may be listed under another name, or belong to another container.
            return not os.path.exists(address)
        return not listening or self._holds_any(listening)


def _effect(paused: Paused, argument: PathArgument) -> Effect | None:
    """None if the call only reads."""
    if argument.effect != "open":
        return argument.effect
    flags = _open_flags(paused)
    if not flags & WRITE_FLAGS or flags & os.O_TMPFILE == os.O_TMPFILE:
        return None
    if not flags & os.O_CREAT:
        return "change"
    return "create" if flags & os.O_EXCL else "replace"


def _open_flags(paused: Paused) -> int:
    if paused.name == "openat2":
        return int.from_bytes(paused.read(paused.arguments[2], 8), "little")
    return paused.arguments[OPEN_FLAGS[paused.name]]


def _follows(paused: Paused, argument: PathArgument) -> bool:
    if argument.flags is None:
        return argument.follows
    flags = paused.arguments[argument.flags]
    return bool(flags & FOLLOW) or (argument.follows and not flags & NO_FOLLOW)


def _resolved(paused: Paused, argument: PathArgument, follows: bool) -> str:
    name = ""
    if argument.name is not None and paused.arguments[argument.name]:
        text = paused.read(paused.arguments[argument.name], LONGEST_PATH)
        name = os.fsdecode(text.partition(b"\0")[0])
    descriptor = CURRENT_FOLDER
    if argument.descriptor is not None:
        descriptor = ctypes.c_int(paused.arguments[argument.descriptor]).value

    path = _as_meant_by(paused.thread, name, descriptor)
    folder, last = os.path.split(path.rstrip(os.sep))
    if follows or not name or last in ("", ".", ".."):
        return os.path.realpath(path)
    return os.path.join(os.path.realpath(folder), last)


def _as_meant_by(thread: int, name: str, descriptor: int = CURRENT_FOLDER) -> str:
    """A path by which this process finds the same file."""
    process = f"/proc/{thread}"
    for own, meant in OWN_NAMES.items():
        if (name + os.sep).startswith(own + os.sep):
            return process + meant + name[len(own) :]
    start = "cwd" if descriptor == CURRENT_FOLDER else f"fd/{descriptor}"
    return os.path.join(process, start, name)


def _has_no_name(path: str) -> bool:
    """As a temporary file that is only open, or a `memfd`."""
    return path.endswith(" (deleted)") and not os.path.lexists(path)


def _addresses(paused: Paused) -> Iterator[Address]:
    for pointer, size in _address_buffers(paused):
        if not pointer or not size:
            continue
        raw = paused.read(pointer, min(size, LONGEST_ADDRESS))
        family = int.from_bytes(raw[:2], "little")
        port = int.from_bytes(raw[2:4], "big")
        if family == socket.AF_INET:
            yield socket.inet_ntop(family, raw[4:8]), port
        elif family == socket.AF_INET6:
            yield socket.inet_ntop(family, raw[8:24]), port
        elif family == socket.AF_UNIX and raw[2:3] == b"\0":
            yield addresses.abstract(raw[2:])
        elif family == socket.AF_UNIX:
            name = os.fsdecode(raw[2:].partition(b"\0")[0])
            yield os.path.realpath(_as_meant_by(paused.thread, name))


def _address_buffers(paused: Paused) -> list[tuple[int, int]]:
    """Where each is in the caller's memory, and its size."""
    _, second, third, _, fifth, sixth = paused.arguments
    if paused.name == "connect":
        return [(second, third)]
    if paused.name == "sendto":
        return [(fifth, sixth)]
    count = 1 if paused.name == "sendmsg" else min(third, MOST_MESSAGES)
    return [struct.unpack("=QI", paused.read(second + index * MESSAGE_SIZE, 12)) for index in range(count)]


def _program(thread: int) -> str:
    return os.path.basename(real.readlink(f"/proc/{thread}/exe"))
