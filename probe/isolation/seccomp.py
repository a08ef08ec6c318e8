"""Has Linux pause chosen system calls of a process and its children, until another process allows or refuses each.

This is seccomp's user notification, which needs Linux 5.5 and no privilege. It works inside most containers.
"""

from __future__ import annotations

import contextlib
import ctypes
import errno
import fcntl
import os
import select
import socket
import struct
from typing import NamedTuple

from .gates import real
from .system_calls import MACHINES, OPEN_FLAGS, WRITE_FLAGS, Architecture, call, give_up_privileges

# From linux/seccomp.h.
SET_FILTER = 1
NEW_LISTENER = 1 << 3
WAIT_KILLABLE = 1 << 5  # since Linux 5.19: a signal does not interrupt a call that is being looked at
ALLOW = 0x7FFF0000
ASK = 0x7FC00000
FAIL = 0x00050000
RECEIVE = 0xC0502100
SEND = 0xC0182101
CONTINUE = 1
NOTIFICATION = struct.Struct("=QIIiIQ6Q")
RESPONSE = struct.Struct("=QqiI")
# Offsets in `seccomp_data`.
NUMBER = 0
ARCHITECTURE = 4
ARGUMENTS = 16
# From linux/filter.h.
LOAD = 0x20
IF_EQUAL = 0x15
IF_ANY_BIT = 0x45
RETURN = 0x06

IO_URING_SETUP = 425
# The flags of the one `sendmsg` that cannot wait for an answer, since it hands the listener over.
HANDING_OVER = socket.MSG_DONTROUTE | socket.MSG_EOR

# An operation, how many to skip if it holds, how many if not, and its operand.
Instruction = tuple[int, int, int, int]


class Paused(NamedTuple):
    """A system call that waits for its answer."""

    cookie: int
    thread: int
    name: str
    arguments: tuple[int, ...]

    def read(self, address: int, size: int) -> bytes:
        """From the caller's memory. It gives less where that ends."""
        memory = real.open(f"/proc/{self.thread}/mem", os.O_RDONLY)
        try:
            return os.pread(memory, size, address)
        finally:
            os.close(memory)


def _machine() -> Architecture:
    name = os.uname().machine
    if name not in MACHINES:
        raise OSError(errno.ENOSYS, f"the system calls of {name} are unknown")
    return MACHINES[name]


def submit(channel: socket.socket) -> None:
    """From now on, the calls of this process and its children wait for the listener at the channel's other end."""
    machine = _machine()
    instructions = _filter(machine)
    code = ctypes.create_string_buffer(b"".join(struct.pack("=HBBI", *each) for each in instructions))
    program = struct.pack("HP", len(instructions), ctypes.addressof(code))
    give_up_privileges()
    try:
        listener = call("syscall", machine.seccomp, SET_FILTER, NEW_LISTENER | WAIT_KILLABLE, program)
    except OSError:
        listener = call("syscall", machine.seccomp, SET_FILTER, NEW_LISTENER, program)
    channel.sendmsg([b"."], [(socket.SOL_SOCKET, socket.SCM_RIGHTS, struct.pack("i", listener))], HANDING_OVER)
    os.close(listener)


def _filter(machine: Architecture) -> list[Instruction]:
    unknown = (RETURN, 0, 0, FAIL | errno.ENOSYS)
    # The calls of a 32-bit program have other numbers, and those in a ring are never seen. Libraries do without a ring.
    instructions = [(LOAD, 0, 0, ARCHITECTURE), (IF_EQUAL, 1, 0, machine.architecture), unknown]
    instructions += [(LOAD, 0, 0, NUMBER), (IF_EQUAL, 0, 1, IO_URING_SETUP), unknown]
    for number, name in machine.names.items():
        decision = _decision(name)
        instructions += [(IF_EQUAL, 0, len(decision), number), *decision]
    return [*instructions, (RETURN, 0, 0, ALLOW)]


def _decision(name: str) -> list[Instruction]:
    """Reading a file, and sending over a connection, go on at full speed."""
    ask, allow = (RETURN, 0, 0, ASK), (RETURN, 0, 0, ALLOW)
    if name in OPEN_FLAGS:
        return [_load(OPEN_FLAGS[name]), (IF_ANY_BIT, 0, 1, WRITE_FLAGS), ask, allow]
    if name == "sendto":
        return [_load(5), (IF_EQUAL, 1, 0, 0), ask, allow]  # the length of its address
    if name == "sendmsg":
        return [_load(2), (IF_EQUAL, 1, 0, HANDING_OVER), ask, allow]
    return [ask]


def _load(argument: int) -> Instruction:
    return (LOAD, 0, 0, ARGUMENTS + 8 * argument)


class CallListener:
    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor
        self.names = _machine().names
        self.poll = select.poll()
        self.poll.register(descriptor, select.POLLIN)

    @classmethod
    def received(cls, channel: socket.socket) -> CallListener | None:
        """None if the other end was closed without one."""
        _, descriptors, _, _ = socket.recv_fds(channel, 1, 1)
        return cls(descriptors[0]) if descriptors else None

    def fileno(self) -> int:
        return self.descriptor

    def close(self) -> None:
        os.close(self.descriptor)

    def next(self, seconds: float = 0.0) -> Paused | None:
        """None if no call comes in that time, or its thread has been killed meanwhile."""
        if not any(events & select.POLLIN for _, events in self.poll.poll(seconds * 1000)):
            return None
        notification = bytearray(NOTIFICATION.size)
        try:
            fcntl.ioctl(self.descriptor, RECEIVE, notification)
        except (FileNotFoundError, InterruptedError):
            return None
        cookie, thread, _, number, _, _, *arguments = NOTIFICATION.unpack(notification)
        return Paused(cookie, thread, self.names[number], tuple(arguments))

    def answer(self, paused: Paused, error: int) -> None:
        """With no error, the call goes ahead."""
        response = RESPONSE.pack(paused.cookie, 0, -error, 0 if error else CONTINUE)
        with contextlib.suppress(FileNotFoundError):
            fcntl.ioctl(self.descriptor, SEND, response)
