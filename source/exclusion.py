"""Which files the user's `exclude` patterns and git's ignore files leave out."""

import contextlib
import os
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from pathspec import GitIgnoreSpec

from .errors import InputError
from .text import shown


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
