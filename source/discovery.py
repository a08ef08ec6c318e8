"""Reads the Python files and notebooks under the paths that the user gave."""

import os
from collections.abc import Iterable, Sequence
from pathlib import Path

from .errors import InputError, Problems
from .notebook import Notebook
from .text import MOST_CODE_BYTES, SUFFIXES, SourceFile, Sources, refuse_if_large, shown

MOST_NOTEBOOK_BYTES = 200_000_000  # with its outputs

# Patterns as in .gitignore, and the folder that they are relative to.
Exclusion = tuple[Path, Sequence[str]]


def decode(path: Path, data: bytes) -> SourceFile:
    if path.suffix == ".ipynb":
        return Notebook.decode(path, data)
    return SourceFile.decode(path, data)


def read(path: Path) -> SourceFile:
    most_bytes = MOST_NOTEBOOK_BYTES if path.suffix == ".ipynb" else MOST_CODE_BYTES
    try:
        refuse_if_large(path, path.stat().st_size, most_bytes)
        return decode(path, path.read_bytes())
    except OSError as error:
        raise InputError(f"{shown(path)}: cannot be read: {error.strerror}") from None


def read_all(paths: Sequence[Path], exclusion: Exclusion | None = None) -> tuple[Sources, Problems]:
    """The files by real path, unparsed, and a message for each that cannot be read.

    A named file is never excluded.
    """
    problems: Problems = {}
    found: list[Path] = []
    for given in paths:
        found += _files(given, exclusion, problems)

    files = {}
    for path in dict.fromkeys(found):
        try:
            files[path] = read(path)
        except InputError as error:
            problems[path] = str(error)
    return files, problems


def load(paths: Sequence[Path], exclusion: Exclusion | None = None) -> tuple[Sources, Problems]:
    """As `read_all`, but a file that does not parse is a problem too."""
    files, problems = read_all(paths, exclusion)
    sources = {}
    for path, file in files.items():
        try:
            file.check_syntax()
            sources[path] = file
        except InputError as error:
            problems[path] = str(error)
    return sources, problems


def _files(path: Path, exclusion: Exclusion | None, problems: Problems) -> Iterable[Path]:
    if not os.path.exists(path):
        raise InputError(f"{path}: no such file or folder")
    if path.is_dir():
        # Imported late, with pathspec: checking one file has no use for it,
        # and has to start quickly.
        from .walk import files_in

        return files_in(path.resolve(), exclusion, problems)
    if not path.is_file() or path.suffix not in ("", *SUFFIXES):
        raise InputError(f"{path}: not a Python file or a notebook")
    return [path.resolve()]
