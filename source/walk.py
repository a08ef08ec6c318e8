"""Lists the files in a folder, without those that `exclude` patterns and git's ignore files leave out."""

import contextlib
import filecmp
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from pathspec import GitIgnoreSpec

from .errors import InputError, Problems
from .text import SUFFIXES, shown

SKIPPED_FOLDERS = {"__pycache__", "node_modules", "site-packages"}
ENVIRONMENT_MARKERS = ("pyvenv.cfg", "conda-meta")


class Patterns(NamedTuple):
    base: Path
    spec: GitIgnoreSpec


def excluded(base: Path, patterns: Sequence[str]) -> list[Patterns]:
    """The patterns are those of .gitignore, or paths as a shell completes them."""
    # A shell's `./data` and `/base/data` are both `/data` in a .gitignore.
    base_prefix = rf"^(\.|{re.escape(str(base))})/"
    anchored = (re.sub(base_prefix, "/", pattern) for pattern in patterns)
    try:
        return [Patterns(base, GitIgnoreSpec.from_lines(anchored))]
    except ValueError as error:
        raise InputError(f"`exclude` has a pattern that is not valid: {error}") from None


def is_excluded(path: Path, base: Path, patterns: Sequence[str]) -> bool:
    return matches(excluded(base, patterns), Path(os.path.realpath(path)), os.path.isdir(path))


def ignored_in(folder: Path) -> list[Patterns]:
    files = (folder / ".git" / "info" / "exclude", folder / ".gitignore")
    return [Patterns(folder, _spec(path)) for path in files if path.is_file()]


def ignored_above(root: Path) -> list[Patterns]:
    """From the folders between the repository's top and `root`."""
    repository = _repository_of(root)
    ignored = []
    for folder in reversed(root.parents):
        if not folder.is_relative_to(repository):
            continue
        for patterns in ignored_in(folder):
            # A folder that the user names is always wanted.
            if not matches([patterns], root, is_folder=True):
                ignored.append(patterns)
    return ignored


def _repository_of(root: Path) -> Path:
    for folder in (root, *root.parents):
        if (folder / ".git").exists():
            return folder
    return root


def matches(patterns: Iterable[Patterns], path: Path, is_folder: bool) -> bool:
    """The last pattern that matches decides, so a `!` in a folder overrules the folders above."""
    slash = "/" if is_folder else ""
    is_matched = False
    for base, spec in patterns:
        name = path.relative_to(base) if path.is_relative_to(base) else path
        decision = spec.check_file(f"{name}{slash}").include
        if decision is not None:
            is_matched = decision
    return is_matched


def _spec(path: Path) -> GitIgnoreSpec:
    try:
        lines = path.read_text("utf-8-sig", "surrogateescape").splitlines()
    except OSError as error:
        raise InputError(f"{shown(path)}: cannot be read: {error.strerror}") from None
    patterns = []
    for line in lines:
        # git passes over a line that is not a pattern, such as `build\`.
        with contextlib.suppress(ValueError):
            patterns += GitIgnoreSpec.from_lines([line]).patterns
    return GitIgnoreSpec(patterns)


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


def other_files(old: Path, new: Path, exclude: Sequence[str], problems: Problems) -> dict[Path, Path | None]:
    """For each file that differs, by its place under `old`: the one under `new`, if any."""

    def listed(root: Path) -> set[Path]:
        files = files_in(root, (root, exclude), problems, suffixes=None)
        return {path.relative_to(root) for path in files if path.suffix not in SUFFIXES}

    before, after = listed(old), listed(new)
    differing: dict[Path, Path | None] = {}
    for name in sorted(before | after):
        old_file, new_file = old / name, new / name
        if not new_file.is_file():
            differing[old_file] = None
        elif not old_file.is_file() or not filecmp.cmp(old_file, new_file, shallow=False):
            differing[old_file] = new_file
    return differing
