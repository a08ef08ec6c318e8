"""Keeps the project's compiled modules from one run to the next. Instrumenting a large one takes most of a second."""

from __future__ import annotations

import hashlib
import marshal
import os
import sys
from collections.abc import Callable, Iterable
from types import CodeType


def cached_code(folder: str, inputs: Iterable[str], build: Callable[[], CodeType]) -> CodeType:
    """`inputs` has every text that `build` depends on."""
    digest = hashlib.sha256(ascii([sys.version, sys.flags.optimize, *inputs]).encode())
    path = os.path.join(folder, digest.hexdigest())
    if os.path.exists(path):
        with open(path, "rb") as stream:
            return marshal.loads(stream.read())

    code = build()
    # Another process may read it at any moment, so it gets its name only once it is whole.
    part = f"{path}.{os.getpid()}.{id(code)}"
    with open(part, "wb") as stream:
        stream.write(marshal.dumps(code))
    os.replace(part, path)
    return code
