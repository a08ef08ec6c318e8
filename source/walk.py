"""Lists the Python files and notebooks in a folder."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from .errors import Problems
from .exclusion import Patterns, excluded, ignored_above, ignored_in, matches
from .text import SUFFIXES, shown

SKIPPED_FOLDERS = {"__pycache__", "node_modules", "site-packages"}
ENVIRONMENT_MARKERS = ("pyvenv.cfg", "conda-meta")


def files_in(
    root: Path,
    exclusion: tuple[Path, Sequence[str]] | None,
    problems: Problems,
    suffixes: Sequence[str] | None = SUFFIXES,
) -> Iterator[Path]:
    """By real path. Without `suffixes`, all files.

    Each folder that cannot be listed is added to `problems`.
    """
    unwanted = excluded(*exclusion) if exclusion else []

    def walk(folder: Path, ignored: list[Patterns]) -> Iterator[Path]:
        try:
            names = sorted(os.listdir(folder))
            ignored = ignored + ignored_in(folder)
        except OSError as error:
            problems[folder] = f"{shown(folder)}: cannot be read: {error.strerror}"
            return

        for name in names:
            if name.startswith("."):
                continue
            path = folder / name
            is_folder = os.path.isdir(path)
            if not _is_wanted(path, is_folder, suffixes):
                continue
            if matches(unwanted, path, is_folder) or matches(ignored, path, is_folder):
                continue
            if is_folder:
                yield from walk(path, ignored)
            else:
                yield path.resolve()

    # A link that leaves the folder leads to a file that the user did not ask to have edited.
    return (path for path in walk(root, ignored_above(root)) if path.is_relative_to(root))


def _is_wanted(path: Path, is_folder: bool, suffixes: Sequence[str] | None) -> bool:
    if is_folder:
        return not _is_skipped(path)
    has_suffix = suffixes is None or path.suffix in suffixes
    return has_suffix and os.path.isfile(path)


def _is_skipped(folder: Path) -> bool:
    is_environment = any(os.path.exists(folder / name) for name in ENVIRONMENT_MARKERS)
    return is_environment or folder.name in SKIPPED_FOLDERS or folder.is_symlink()
