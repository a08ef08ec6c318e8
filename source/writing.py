"""The one gate through which the user's files are changed."""

import contextlib
import os
import shutil
import tempfile
from collections.abc import Mapping
from pathlib import Path

from .errors import InputError
from .text import SourceFile, Sources, changed_files, shown


def write_patch(old: Sources, new: Sources) -> None:
    """Writes every changed file, or none of them."""
    files = changed_files(old, new)
    try:
        for file in files:
            if obstacle := _obstacle(old[file.path], file):
                raise InputError(f"{shown(file.path)} {obstacle}, so nothing was written")
        replace_files({file.path: file.encode() for file in files})
    except OSError as error:
        raise InputError(f"the patch cannot be written, so no file was changed: {error}") from None


def _obstacle(old: SourceFile, new: SourceFile) -> str | None:
    if not new.parses():
        return "would not parse with the patch"
    stored = old.path.read_bytes()
    if not old.is_stored_as(stored):
        return "changed while safegrad ran"
    if stored != old.encode():
        return f"has characters that {old.encoding} would store differently"
    if not os.access(old.path, os.W_OK):
        return "is read-only"
    return None


def replace_files(contents: Mapping[Path, bytes]) -> None:
    """Stages both versions of every file first, so that a full disk cannot prevent a rollback."""
    with contextlib.ExitStack() as staging:
        versions = []
        for path, data in contents.items():
            old = _staged(path, path.read_bytes(), staging)
            new = _staged(path, data, staging)
            versions.append((path, old, new))

        try:
            for path, _, new in versions:
                os.replace(new, path)
        except BaseException:
            for path, old, new in versions:
                was_replaced = not new.exists()
                if was_replaced:
                    os.replace(old, path)
            raise


def _staged(beside: Path, data: bytes, staging: contextlib.ExitStack) -> Path:
    """A temporary file in the same folder, since a rename cannot cross file systems."""
    handle, name = tempfile.mkstemp(dir=beside.parent, prefix=".safegrad-")
    staging.callback(Path(name).unlink, missing_ok=True)
    with os.fdopen(handle, "wb") as stream:
        stream.write(data)
        stream.flush()
        os.fsync(handle)

    status = beside.stat()
    # Run as root, as in a container, safegrad must not take a file from its owner.
    # Others may not give one away.
    with contextlib.suppress(PermissionError):
        os.chown(name, status.st_uid, status.st_gid)
    shutil.copymode(beside, name)
    return Path(name)
