"""How two versions of a project differ in their files that are not Python."""

import filecmp
from collections.abc import Sequence
from pathlib import Path

from .errors import Problems
from .text import SUFFIXES
from .walk import files_in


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
