"""Has macOS refuse writes outside some folders, and connections to other machines, with its sandbox."""

from __future__ import annotations

import ctypes
import os

from .writable import existing_entries

MOST_RULES = 200  # for the files that the caches hold: a profile has a small limit on its size


def restrict(writable: list[str], caches: list[str], allows_network: bool) -> None:
    """From now on, for this process and its children."""
    message = ctypes.c_char_p()
    text = profile(writable, caches, allows_network)
    if ctypes.CDLL(None).sandbox_init(os.fsencode(text), ctypes.c_uint64(0), ctypes.byref(message)):
        raise OSError(f"sandbox_init: {os.fsdecode(message.value or b'')}")


def profile(writable: list[str], caches: list[str], allows_network: bool) -> str:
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
