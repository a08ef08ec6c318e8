"""Linux's system calls that change a file or reach an address, and where their arguments are."""

from __future__ import annotations

import os
from typing import Literal, NamedTuple

WRITE_FLAGS = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC | os.O_APPEND

# What a call does to a path. That of "open" depends on its flags.
Effect = Literal["open", "create", "replace", "change", "remove"]


class PathArgument(NamedTuple):
    effect: Effect
    name: int | None  # the index of the path; None if the call takes only a descriptor
    descriptor: int | None = None  # the index of the descriptor that the path is relative to
    follows: bool = False  # whether a link at the path's end stands for its target
    flags: int | None = None  # the index of the flags that may say otherwise


class Call(NamedTuple):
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
    "open": Call(2, None, (PathArgument("open", 0, follows=True),)),
    "openat": Call(257, 56, (PathArgument("open", 1, 0, follows=True),)),
    "openat2": Call(437, 437, (PathArgument("open", 1, 0, follows=True),)),
    "creat": Call(85, None, (PathArgument("replace", 0, follows=True),)),
    "mkdir": Call(83, None, (PathArgument("create", 0),)),
    "mkdirat": Call(258, 34, (PathArgument("create", 1, 0),)),
    "mknod": Call(133, None, (PathArgument("create", 0),)),
    "mknodat": Call(259, 33, (PathArgument("create", 1, 0),)),
    "symlink": Call(88, None, (PathArgument("create", 1),)),
    "symlinkat": Call(266, 36, (PathArgument("create", 2, 1),)),
    # A write through the new name would change the old file.
    "link": Call(86, None, (PathArgument("change", 0), PathArgument("create", 1))),
    "linkat": Call(265, 37, (PathArgument("change", 1, 0, flags=4), PathArgument("create", 3, 2))),
    "rename": Call(82, None, (PathArgument("change", 0), PathArgument("replace", 1))),
    "renameat": Call(264, 38, MOVING_AT),
    "renameat2": Call(316, 276, MOVING_AT),
    "unlink": Call(87, None, (PathArgument("remove", 0),)),
    "unlinkat": Call(263, 35, (PathArgument("remove", 1, 0),)),
    "rmdir": Call(84, None, BY_LINK),
    "truncate": Call(76, 45, BY_PATH),
    "chmod": Call(90, None, BY_PATH),
    "fchmod": Call(91, 52, BY_DESCRIPTOR),
    "fchmodat": Call(268, 53, _by_folder()),
    "fchmodat2": Call(452, 452, _by_folder(flags=3)),
    "chown": Call(92, None, BY_PATH),
    "lchown": Call(94, None, BY_LINK),
    "fchown": Call(93, 55, BY_DESCRIPTOR),
    "fchownat": Call(260, 54, _by_folder(flags=4)),
    "utime": Call(132, None, BY_PATH),
    "utimes": Call(235, None, BY_PATH),
    "futimesat": Call(261, None, _by_folder()),
    "utimensat": Call(280, 88, _by_folder(flags=3)),
    "setxattr": Call(188, 5, BY_PATH),
    "lsetxattr": Call(189, 6, BY_LINK),
    "fsetxattr": Call(190, 7, BY_DESCRIPTOR),
    "setxattrat": Call(463, 463, _by_folder(flags=2)),
    "removexattr": Call(197, 14, BY_PATH),
    "lremovexattr": Call(198, 15, BY_LINK),
    "fremovexattr": Call(199, 16, BY_DESCRIPTOR),
    "removexattrat": Call(466, 466, _by_folder(flags=2)),
    "connect": Call(42, 203),
    "sendto": Call(44, 206),
    "sendmsg": Call(46, 211),
    "sendmmsg": Call(307, 269),
}
# The index of the flags. `openat2` has them in a structure.
OPEN_FLAGS = {"open": 1, "openat": 2}


class Machine(NamedTuple):
    architecture: int  # as in linux/audit.h
    seccomp: int
    names: dict[int, str]


MACHINES = {
    "x86_64": Machine(0xC000003E, 317, {call.x86_64: name for name, call in CALLS.items()}),
    "aarch64": Machine(0xC00000B7, 277, {call.aarch64: name for name, call in CALLS.items() if call.aarch64}),
}
