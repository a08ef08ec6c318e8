"""The errors of the file layer, which have to read as the kernel's do."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from typing import Any

PATH_TYPES = (str, bytes, os.PathLike)


def error(code: int, path: Any) -> OSError:
    return OSError(code, os.strerror(code), os.fspath(path))


@contextlib.contextmanager
def naming(*paths: Any) -> Iterator[None]:
    """An error names the paths as the program gave them."""
    try:
        yield
    except OSError as raised:
        for attribute, path in zip(("filename", "filename2"), paths):
            if isinstance(path, PATH_TYPES) and raised.errno is not None:
                setattr(raised, attribute, os.fspath(path))
        raise
