"""Has the Linux kernel refuse the writes that Python never sees: those of C libraries and of other programs."""

from __future__ import annotations

import ctypes
import os
import struct
import sys

CREATE_RULESET, ADD_RULE, RESTRICT_SELF = 444, 445, 446
PATH_BENEATH, ASK_VERSION, SET_NO_NEW_PRIVILEGES = 1, 1, 38
# Writing to a file, and removing or making any kind of entry.
WRITES = 1 << 1 | 0b111111111 << 4
MOVE, TRUNCATE = 1 << 13, 1 << 14  # since versions 2 and 3


def confine(writable: list[str]) -> bool:
    """From now on, this process and its children write only below these folders. False if the kernel cannot do it."""
    if sys.platform != "linux":
        return False
    libc = ctypes.CDLL(None)
    version = libc.syscall(CREATE_RULESET, None, ctypes.c_size_t(0), ASK_VERSION)
    # Version 1 refuses every move between folders, even in scratch space.
    if version < 2:
        return False
    rights = WRITES | MOVE | (TRUNCATE if version >= 3 else 0)
    ruleset = libc.syscall(CREATE_RULESET, struct.pack("=Q", rights), ctypes.c_size_t(8), 0)
    for folder in filter(os.path.isdir, writable):
        handle = os.open(folder, os.O_PATH)
        libc.syscall(ADD_RULE, ruleset, PATH_BENEATH, struct.pack("=Qi", rights, handle), 0)
        os.close(handle)
    libc.prctl(SET_NO_NEW_PRIVILEGES, *map(ctypes.c_ulong, (1, 0, 0, 0)))
    confined = libc.syscall(RESTRICT_SELF, ruleset, 0) == 0
    os.close(ruleset)
    return confined
