"""Has the Linux kernel refuse the writes that Python never sees: those of C libraries and of other programs."""

from __future__ import annotations

import ctypes
import os
import struct
import sys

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

SET_NO_NEW_PRIVILEGES = 38  # from linux/prctl.h


def confine(writable: list[str]) -> bool:
    """From now on, this process and its children write only below these folders. False if the kernel cannot do it."""
    if sys.platform != "linux":
        return False
    libc = ctypes.CDLL(None)
    version = libc.syscall(CREATE_RULESET, None, ctypes.c_size_t(0), ASK_VERSION)
    # Version 1 refuses every move between folders, even in scratch space.
    if version < 2:
        return False
    rights = WRITE_FILE | CHANGE_ENTRIES | MOVE
    if version >= 3:
        rights |= TRUNCATE

    ruleset = libc.syscall(CREATE_RULESET, struct.pack("=Q", rights), ctypes.c_size_t(8), 0)
    for folder in filter(os.path.isdir, writable):
        handle = os.open(folder, os.O_PATH)
        libc.syscall(ADD_RULE, ruleset, PATH_BENEATH, struct.pack("=Qi", rights, handle), 0)
        os.close(handle)

    # An unprivileged process may restrict itself only once it can gain no privileges.
    libc.prctl(SET_NO_NEW_PRIVILEGES, *map(ctypes.c_ulong, (1, 0, 0, 0)))
    confined = libc.syscall(RESTRICT_SELF, ruleset, 0) == 0
    os.close(ruleset)
    return confined
