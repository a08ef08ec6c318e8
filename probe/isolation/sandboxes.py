"""Has the operating system itself refuse a run's writes outside some folders. `confinement` chooses among these means.

- Landlock needs Linux 5.19.
- Namespaces make the file systems read-only, and leave a new loopback as the only network. They serve a Linux that is
  too old for the monitor, and need root, or a system that lets users make them.
- Seatbelt is the sandbox of macOS. It also refuses connections to other machines.
"""

from __future__ import annotations

import contextlib
import ctypes
import errno
import fcntl
import os
import re
import socket
import struct

from .system_calls import call, give_up_privileges
from .writable import existing_entries, is_kernels, is_within_any

# System calls, for which libc has no functions.
CREATE_RULESET = 444
ADD_RULE = 445
RESTRICT_SELF = 446

# From linux/landlock.h.
PATH_BENEATH = 1
ASK_VERSION = 1
WRITE_FILE = 1 << 1
CHANGE_ENTRIES = 0b111111111 << 4  # removing or making any kind of entry
MOVE = 1 << 13  # since version 2
TRUNCATE = 1 << 14  # since version 3

# From linux/sched.h.
NEW_MOUNTS = 0x00020000
NEW_USERS = 0x10000000
NEW_NETWORK = 0x40000000
# From linux/mount.h.
READ_ONLY = 1
REMOUNT = 1 << 5
BIND = 1 << 12
RECURSIVE = 1 << 14
SLAVE = 1 << 19
# A user's remount has to repeat the options that the mount has.
OPTIONS = {"nosuid": 1 << 1, "nodev": 1 << 2, "noexec": 1 << 3, "nosymfollow": 1 << 8}
# From linux/sockios.h and linux/if.h.
SET_INTERFACE_FLAGS = 0x8914
UP = 1
MOST_MOUNTS = 2000  # for the files that the caches hold

MOST_RULES = 200  # for the files that the caches hold: a profile has a small limit on its size


def restrict_by_landlock(writable: list[str]) -> None:
    """From now on, this process and its children write only below these folders."""
    version = call("syscall", CREATE_RULESET, None, 0, ASK_VERSION)
    if version < 2:
        raise OSError(errno.ENOSYS, "Landlock 1 refuses every move between folders, even in scratch space")
    rights = WRITE_FILE | CHANGE_ENTRIES | MOVE
    if version >= 3:
        rights |= TRUNCATE

    ruleset = call("syscall", CREATE_RULESET, struct.pack("=Q", rights), 8, 0)
    for folder in filter(os.path.isdir, writable):
        handle = os.open(folder, os.O_PATH)
        call("syscall", ADD_RULE, ruleset, PATH_BENEATH, struct.pack("=Qi", rights, handle), 0)
        os.close(handle)

    give_up_privileges()
    call("syscall", RESTRICT_SELF, ruleset, 0)
    os.close(ruleset)


def make_read_only(writable: list[str], caches: list[str]) -> None:
    """In the caches, only what exists becomes read-only."""
    _unshare(NEW_MOUNTS)
    # Without this, the mounts below would show outside the run.
    _mount(None, "/", RECURSIVE | SLAVE)
    open_folders = [folder for folder in (*writable, *caches) if os.path.isdir(folder)]
    for folder in open_folders:
        _mount(folder, folder, BIND | RECURSIVE)
    kept = {path for path in existing_entries(caches, writable, MOST_MOUNTS) if not os.path.islink(path)}
    for path in kept:
        # Another program may have deleted it since, or it may be another user's.
        with contextlib.suppress(FileNotFoundError, PermissionError):
            _mount(path, path, BIND | RECURSIVE)

    for path, options in _mounts().items():
        is_open = is_kernels(path) or is_within_any(path, open_folders)
        is_closed = not is_open or path in kept
        if is_closed and "rw" in options:
            _remount_read_only(path, options)
    if os.access("/", os.W_OK):
        raise PermissionError("the file system stays writable")
    # The current folder is still the one beneath the new mounts.
    os.chdir(os.getcwd())


def _remount_read_only(path: str, options: list[str]) -> None:
    flags = REMOUNT | BIND | READ_ONLY | sum(OPTIONS.get(option, 0) for option in options)
    try:
        _mount(None, path, flags)
    except OSError:
        # One that the user cannot reach, or that another mount covers, takes no writes anyway.
        if os.path.ismount(path) and os.access(path, os.W_OK):
            raise


def leave_network(scratch: str) -> None:
    """Comes after `make_read_only`, which has gained the right to do it."""
    call("unshare", NEW_NETWORK)
    with socket.socket() as any_socket:
        fcntl.ioctl(any_socket, SET_INTERFACE_FLAGS, struct.pack("16sH22x", b"lo", UP))

    # Ranks find each other by the machine's name, whose usual address is gone.
    hosts = os.path.join(scratch, "hosts")
    with open(hosts, "w", encoding="utf-8") as stream:
        stream.write(f"127.0.0.1 localhost {socket.gethostname()}\n")
    _mount(hosts, "/etc/hosts", BIND)


def _unshare(kind: int) -> None:
    """A user gains the right in a user namespace, and keeps the same ids there."""
    with contextlib.suppress(PermissionError):
        call("unshare", kind)
        return
    user, group = os.geteuid(), os.getegid()
    call("unshare", kind | NEW_USERS)
    for name, text in (("setgroups", "deny"), ("uid_map", f"{user} {user} 1"), ("gid_map", f"{group} {group} 1")):
        with open(f"/proc/self/{name}", "w", encoding="ascii") as stream:
            stream.write(text)


def _mount(source: str | None, target: str, flags: int) -> None:
    call("mount", os.fsencode(source or "none"), os.fsencode(target), None, flags, None)


def _mounts() -> dict[str, list[str]]:
    """The options of the topmost mount at each path."""
    with open("/proc/self/mountinfo", "rb") as stream:
        rows = [line.split() for line in stream]
    return {_unescaped(row[4]): row[5].decode().split(",") for row in rows}


def _unescaped(path: bytes) -> str:
    """The kernel writes a space in octal."""
    return os.fsdecode(re.sub(rb"\\([0-7]{3})", lambda digits: bytes([int(digits[1], 8)]), path))


def restrict_by_seatbelt(writable: list[str], caches: list[str], allows_network: bool) -> None:
    """From now on, for this process and its children."""
    message = ctypes.c_char_p()
    text = seatbelt_profile(writable, caches, allows_network)
    if ctypes.CDLL(None).sandbox_init(os.fsencode(text), ctypes.c_uint64(0), ctypes.byref(message)):
        raise OSError(f"sandbox_init: {os.fsdecode(message.value or b'')}")


def seatbelt_profile(writable: list[str], caches: list[str], allows_network: bool) -> str:
    """Of two rules that match, the later one holds."""
    rules = ["(version 1)", "(allow default)", "(deny file-write*)"]
    rules += [f"(allow file-write* {_below(folder)})" for folder in (*writable, *caches)]
    rules += [f"(deny file-write* {_below(path)})" for path in existing_entries(caches, writable, MOST_RULES)]
    if not allows_network:
        rules += ['(deny network-outbound (remote ip "*:*"))', '(allow network-outbound (remote ip "localhost:*"))']
    return "\n".join(rules)


def _below(path: str) -> str:
    escaped = path.replace("\\", "\\\\").replace('"', '\\"')
    return f'(subpath "{escaped}")'
