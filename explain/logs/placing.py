"""Finds a log's frames in the project, which may have moved or changed since, and the files that they import."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from ...analysis.syntax import import_path, imports_in
from ...source.notebook import Notebook
from ...source.text import SourceFile, Sources, module_path
from .tracebacks import Frame

INSTALLED = re.compile(r"(?i).*/(?:site-packages|dist-packages|lib/python[\d.]+|python\d*/lib)/")
CELL = re.compile(r"Cell In|Input In|<ipython-input|.*ipykernel_\d+")

# The answer should come in seconds, however large the project is.
MOST_CHARACTERS = 1_000_000


@dataclass(frozen=True)
class Placed:
    frame: Frame
    file: SourceFile
    line: int | None  # None if the file no longer has the line

    @property
    def has_moved(self) -> bool:
        return self.line is not None and self.file.cell_and_line(self.line)[1] != self.frame.line


def is_installed(frame: Frame) -> bool:
    """Whether the frame is a library's, or Python's own."""
    path = frame.path.replace("\\", "/")
    return bool(INSTALLED.match(path)) or path.startswith(("<frozen", "<string>", "<eval_with_key>"))


def place_all(frames: Iterable[Frame], files: Sources, root: Path) -> list[Placed]:
    placed = (place(frame, files, root) for frame in frames)
    return [each for each in placed if each]


def place(frame: Frame, files: Sources, root: Path) -> Placed | None:
    if CELL.match(frame.path):
        return _in_a_cell(frame, files)

    path = frame.path.replace("\\", "/")
    parts = path.split("/")
    # A project may be installed as a package, but a library's `utils.py` is not the project's.
    installed = INSTALLED.match(path)
    least = max(len(path[installed.end() :].split("/")), 2) if installed else 1

    ranked = []
    for file in files.values():
        shared = _shared_ending(parts, file.path.parts)
        if shared < least:
            continue
        placed = Placed(frame, file, _line_in(file, frame))
        is_quoted = bool(frame.source) and placed.line is not None
        is_whole_path = shared >= min(len(file.path.parts) - len(root.parts), len(parts))
        if is_quoted or is_whole_path:
            ranked.append(((is_quoted, shared, not placed.has_moved), placed))
    if ranked:
        return max(ranked, key=lambda pair: pair[0])[1]
    return None if is_installed(frame) else _in_a_renamed_file(frame, files)


def _shared_ending(first: Sequence[str], second: Sequence[str]) -> int:
    count = 0
    for one, other in zip(reversed(first), reversed(second), strict=False):
        if one != other:
            break
        count += 1
    return count


def _quotes(frame: Frame, text: str) -> bool:
    if frame.may_be_cut:
        return text.strip().startswith(frame.source)
    # A log in another encoding has lost the characters outside ASCII.
    return _ascii(text) == _ascii(frame.source)


def _ascii(text: str) -> bytes:
    return b"".join(text.encode("ascii", "ignore").split())


def _quoted_lines(file: SourceFile, frame: Frame) -> list[int]:
    return [number for number, text in enumerate(file.lines, 1) if _quotes(frame, text)]


def _line_in(file: SourceFile, frame: Frame) -> int | None:
    if not frame.source:
        return frame.line if 0 < frame.line <= len(file.lines) else None
    return min(_quoted_lines(file, frame), key=lambda number: abs(number - frame.line), default=None)


def _in_a_cell(frame: Frame, files: Sources) -> Placed | None:
    """A traceback has a cell's execution count, which the saved notebook may not, so the quoted line decides."""
    if not frame.source:
        return None
    notebooks = [file for file in files.values() if isinstance(file, Notebook)]
    found = [Placed(frame, file, line) for file in notebooks for line in _quoted_lines(file, frame)]
    return _only([placed for placed in found if not placed.has_moved] or found)


def _in_a_renamed_file(frame: Frame, files: Sources) -> Placed | None:
    """A scheduler may run a copy under another name."""
    if not frame.source:
        return None
    long_enough = [file for file in files.values() if 0 < frame.line <= len(file.lines)]
    quoting = [file for file in long_enough if _quotes(frame, file.lines[frame.line - 1])]
    return _only([Placed(frame, file, frame.line) for file in quoting])


def _only(found: list[Placed]) -> Placed | None:
    return found[0] if len(found) == 1 else None


def files_in_reach(named: Sequence[SourceFile], files: Sources) -> Sources:
    """The named files and what they import, nearest first. If none is named, those that use torch."""
    by_module: defaultdict[str, list[SourceFile]] = defaultdict(list)
    for path, file in files.items():
        by_module[module_path(path).name].append(file)

    pending = list(named)
    if not pending:
        pending = [file for file in files.values() if "torch" in file.text]
        pending.sort(key=lambda file: "backward" not in file.text)

    reached: dict[Path, SourceFile] = {}
    characters = 0
    for file in pending:
        if characters > MOST_CHARACTERS:
            break
        if file.path in reached or not file.parses():
            continue
        reached[file.path] = file
        characters += len(file.text)
        for name in _imported_names(file):
            pending += by_module.pop(name, [])
    return reached


def _imported_names(file: SourceFile) -> Iterator[str]:
    for statement, alias in imports_in(file.tree):
        yield from import_path(statement, alias).lstrip(".").split(".")
