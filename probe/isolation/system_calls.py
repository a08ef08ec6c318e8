"""Linux's system calls that change a file or reach an address, and a way to make those that Python does not offer."""

from __future__ import annotations

import ctypes
import os
from typing import Literal, NamedTuple

WRITE_FLAGS = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC | os.O_APPEND

# What a call does to a path. That of "open" depends on its flags.
Effect = Literal["open", "create", "replace", "change", "remove"]

SET_NO_NEW_PRIVILEGES = 38  # from linux/prctl.h


class PathArgument(NamedTuple):
    effect: Effect
    name: int | None  # the index of the path; None if the call takes only a descriptor
    descriptor: int | None = None  # the index of the descriptor that the path is relative to
    follows: bool = False  # whether a link at the path's end stands for its target
    flags: int | None = None  # the index of the flags that may say otherwise


class SystemCall(NamedTuple):
    x86_64: int
    aarch64: int | None
    paths: tuple[PathArgument, ...] = ()  # none for a call on a socket


BY_PATH = (PathArgument("change", 0, follows=True),)
BY_LINK = (PathArgument("change", 0),)
BY_DESCRIPTOR = (PathArgument("change", None, 0),)
MOVING_AT = (PathArgument("change", 1, 0), PathArgument("replace", 3, 2))


def _by_folder(flags: int | None = None) -> tuple[PathArgument, ...]:
    return (PathArgument("change", 1, 0, follows=True, flags=flags),)


CALLS = {
    "open": SystemCall(2, None, (PathArgument("open", 0, follows=True),)),
    "openat": SystemCall(257, 56, (PathArgument("open", 1, 0, follows=True),)),
    "openat2": SystemCall(437, 437, (PathArgument("open", 1, 0, follows=True),)),
    "creat": SystemCall(85, None, (PathArgument("replace", 0, follows=True),)),
    "mkdir": SystemCall(83, None, (PathArgument("create", 0),)),
    "mkdirat": SystemCall(258, 34, (PathArgument("create", 1, 0),)),
    "mknod": SystemCall(133, None, (PathArgument("create", 0),)),
    "mknodat": SystemCall(259, 33, (PathArgument("create", 1, 0),)),
    "symlink": SystemCall(88, None, (PathArgument("create", 1),)),
    "symlinkat": SystemCall(266, 36, (PathArgument("create", 2, 1),)),
    # A write through the new name would change the old file.
    "link": SystemCall(86, None, (PathArgument("change", 0), PathArgument("create", 1))),
    "linkat": SystemCall(265, 37, (PathArgument("change", 1, 0, flags=4), PathArgument("create", 3, 2))),
    "rename": SystemCall(82, None, (PathArgument("change", 0), PathArgument("replace", 1))),
    "renameat": SystemCall(264, 38, MOVING_AT),
    "renameat2": SystemCall(316, 276, MOVING_AT),
    "unlink": SystemCall(87, None, (PathArgument("remove", 0),)),
    "unlinkat": SystemCall(263, 35, (PathArgument("remove", 1, 0),)),
    "rmdir": SystemCall(84, None, BY_LINK),
    "truncate": SystemCall(76, 45, BY_PATH),
    "chmod": SystemCall(90, None, BY_PATH),
    "fchmod": SystemCall(91, 52, BY_DESCRIPTOR),
    "fchmodat": SystemCall(268, 53, _by_folder()),
    "fchmodat2": SystemCall(452, 452, _by_folder(flags=3)),
    "chown": SystemCall(92, None, BY_PATH),
    "lchown": SystemCall(94, None, BY_LINK),
    "fchown": SystemCall(93, 55, BY_DESCRIPTOR),
    "fchownat": SystemCall(260, 54, _by_folder(flags=4)),
    "utime": SystemCall(132, None, BY_PATH),
    "utimes": SystemCall(235, None, BY_PATH),
    "futimesat": SystemCall(261, None, _by_folder()),
    "utimensat": SystemCall(280, 88, _by_folder(flags=3)),
    "setxattr": SystemCall(188, 5, BY_PATH),
    "lsetxattr": SystemCall(189, 6, BY_LINK),
    "fsetxattr": SystemCall(190, 7, BY_DESCRIPTOR),
    "setxattrat": SystemCall(463, 463, _by_folder(flags=2)),
    "removexattr": SystemCall(197, 14, BY_PATH),
    "lremovexattr": SystemCall(198, 15, BY_LINK),
    "fremovexattr": SystemCall(199, 16, BY_DESCRIPTOR),
    "removexattrat": SystemCall(466, 466, _by_folder(flags=2)),
    "connect": SystemCall(42, 203),
    "sendto": SystemCall(44, 206),
    "sendmsg": SystemCall(46, 211),
    "sendmmsg": SystemCall(307, 269),
}
# The index of the flags. `openat2` has them in a structure.
OPEN_FLAGS = {"open": 1, "openat": 2}


class Architecture(NamedTuple):
    architecture: int  # as in linux/audit.h
    seccomp: int
    names: dict[int, str]


MACHINES = {
    "x86_64": Architecture(0xC000003E, 317, {call.x86_64: name for name, call in CALLS.items()}),
    "aarch64": Architecture(0xC00000B7, 277, {call.aarch64: name for name, call in CALLS.items() if call.aarch64}),
}


def call(name: str, *arguments: int | bytes | None) -> int:
    """Raises `OSError` where the function gives -1."""
    function = getattr(ctypes.CDLL(None, use_errno=True), name)
    # A plain int would leave the upper half of its register undefined.
    result = function(*(ctypes.c_long(each) if isinstance(each, int) else each for each in arguments))
    if result == -1:
        code = ctypes.get_errno()
        raise OSError(code, f"{name}: {os.strerror(code)}")
    return result


def give_up_privileges() -> None:
    """An unprivileged process may restrict itself only once it can gain no privileges."""
    call("prctl", SET_NO_NEW_PRIVILEGES, 1, 0, 0, 0)
