"""Lists the Python files and notebooks in a folder."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from .exclusion import Patterns, excluded, ignored_above, ignored_in, matches
from .text import SUFFIXES, shown

SKIPPED_FOLDERS = {"__pycache__", "node_modules", "site-packages"}
ENVIRONMENT_MARKERS = ("pyvenv.cfg", "conda-meta")


def files_in(
    root: Path,
    exclusion: tuple[Path, Sequence[str]] | None,
    problems: list[str],
    suffixes: Sequence[str] | None = SUFFIXES,
) -> Iterator[Path]:
    """By real path. Without `suffixes`, all files. Each folder that cannot be listed is added to `problems`."""
    unwanted = excluded(*exclusion) if exclusion else []

    def walk(folder: Path, ignored: list[Patterns]) -> Iterator[Path]:
        try:
            names = sorted(os.listdir(folder))
            ignored = ignored + ignored_in(folder)
        except OSError as error:
            problems.append(f"{shown(folder)}: cannot be read: {error.strerror}")
            return
        for path in (folder / name for name in names if not name.startswith(".")):
            is_folder = os.path.isdir(path)
            has_suffix = suffixes is None or path.suffix in suffixes
            is_wanted = not _is_skipped(path) if is_folder else has_suffix and os.path.isfile(path)
            if is_wanted and not matches(unwanted, path, is_folder) and not matches(ignored, path, is_folder):
                yield from walk(path, ignored) if is_folder else [path.resolve()]

    # A link that leaves the folder leads to a file that the user did not ask to have edited.
    return (path for path in walk(root, ignored_above(root)) if path.is_relative_to(root))


def _is_skipped(folder: Path) -> bool:
    is_environment = any(os.path.exists(folder / name) for name in ENVIRONMENT_MARKERS)
    return is_environment or folder.name in SKIPPED_FOLDERS or folder.is_symlink()
