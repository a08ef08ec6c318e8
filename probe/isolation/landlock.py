"""Has Linux refuse every write outside some folders, with Landlock. That needs Linux 5.19."""

from __future__ import annotations

import errno
import os
import struct

from .libc import call, give_up_privileges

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


def restrict(writable: list[str]) -> None:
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
