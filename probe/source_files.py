"""The paths and lines of the program's files.

`os.path.realpath` and `linecache` drop every `OSError`. That includes the `TimeoutError` of a handler for SIGALRM,
if the signal happens to arrive in there. An error of the system's has a number, and a handler's has none.
"""

from __future__ import annotations

import linecache
import os
import tokenize
from pathlib import Path


def real_path(filename: str) -> str:
    try:
        return str(Path(filename).resolve(strict=True))
    except OSError as error:
        if error.errno is None:
            raise
        return os.path.realpath(filename)


def line_of(filename: str, line: int) -> str:
    if filename not in linecache.cache:
        _load(filename)
    return linecache.getline(filename, line)


def _load(filename: str) -> None:
    """As `linecache` would. What is no readable file is left to that."""
    try:
        status = os.stat(filename)
        with tokenize.open(filename) as stream:
            linecache.cache[filename] = (status.st_size, status.st_mtime, stream.readlines(), filename)
    except OSError as error:
        if error.errno is None:
            raise
    except (SyntaxError, UnicodeDecodeError):
        pass
