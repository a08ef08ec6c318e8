"""Differences between two versions of the sources."""

import difflib
import io
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from .text import Edit, SourceFile, Sources, Span, changed_files

QUOTED_BY_GIT = re.compile(rb'[\x00-\x1f"\\\x7f]')


@dataclass(frozen=True)
class Hunk:
    """Lines of the old file, and the lines of the new file that replace them. Both count from 1."""

    path: Path
    old: range
    new: range

    def parts(self) -> list["Hunk"]:
        """One for each line, where each was changed in place."""
        if len(self.old) != len(self.new):
            return [self]
        pairs = zip(self.old, self.new, strict=True)
        return [Hunk(self.path, range(old, old + 1), range(new, new + 1)) for old, new in pairs]


def hunks(old: Sources, new: Sources) -> Iterator[Hunk]:
    for file in changed_files(old, new):
        before = _without_line_ends(old[file.path]) if file.path in old else []
        yield from _file_hunks(file.path, before, _without_line_ends(file))


def _file_hunks(path: Path, before: list[str], after: list[str]) -> Iterator[Hunk]:
    # The matcher takes quadratic time over repeated lines,
    # so it is spared the two ends that are the same.
    head = _common_start(before, after)
    tail = _common_start(before[head:][::-1], after[head:][::-1])
    old_middle = before[head : len(before) - tail]
    new_middle = after[head : len(after) - tail]
    matcher = difflib.SequenceMatcher(None, old_middle, new_middle, autojunk=False)

    first_line = head + 1
    for tag, old_start, old_end, new_start, new_end in matcher.get_opcodes():
        if tag != "equal":
            old_lines = range(first_line + old_start, first_line + old_end)
            new_lines = range(first_line + new_start, first_line + new_end)
            yield Hunk(path, old_lines, new_lines)


def _common_start(first: list[str], second: list[str]) -> int:
    for index, (one, other) in enumerate(zip(first, second, strict=False)):
        if one != other:
            return index
    return min(len(first), len(second))


def _without_line_ends(file: SourceFile) -> list[str]:
    return [line.rstrip("\r\n") for line in file.lines]


def undo(hunk: Hunk, old: Sources, new: Sources) -> Edit:
    """The edit to the new file that takes a hunk back."""
    before, after = old[hunk.path], new[hunk.path]
    start = after.line_starts[hunk.new.start - 1]
    end = after.line_starts[hunk.new.stop - 1]
    old_start = before.line_starts[hunk.old.start - 1]
    old_end = before.line_starts[hunk.old.stop - 1]

    if hunk.new.start > 1 and end == len(after.text):
        # Without a final newline, adding or removing the last line
        # changes the end of the line above it.
        line_above = after.lines[hunk.new.start - 2].rstrip("\r\n")
        start = after.line_starts[hunk.new.start - 2] + len(line_above)
        old_start = before.line_starts[hunk.old.start - 2] + len(line_above)
    return Edit(hunk.path, start, end, before.text[old_start:old_end])


def span_before(span: Span, old: Sources, new: Sources) -> Span:
    """Where a place in the new sources was in the old ones. In a changed line, it has no columns."""
    shift = 0
    for hunk in hunks(old, new):
        if hunk.path != span.path or span.end_line < hunk.new.start:
            continue
        if span.line < hunk.new.stop:
            # A hunk may have more new lines than old ones.
            last = max(hunk.old.start, hunk.old.stop - 1)
            line = min(max(span.line + shift, 1), last, len(old[span.path].lines))
            return Span(span.path, line, -1, line, -1)
        shift += len(hunk.old) - len(hunk.new)
    return replace(span, line=span.line + shift, end_line=span.end_line + shift)


def unified_diff(old: Sources, new: Sources, base: Path) -> bytes:
    """A diff in each file's own encoding and line ends, for `git apply` to take in `base`."""
    return b"".join(_file_diff(old[file.path], file, base) for file in changed_files(old, new))


def _file_diff(old: SourceFile, new: SourceFile, base: Path) -> bytes:
    name = os.fsencode(Path(os.path.relpath(new.path, base)).as_posix())
    headers = _header(b"a/" + name), _header(b"b/" + name)
    lines = difflib.diff_bytes(difflib.unified_diff, _git_lines(old), _git_lines(new), *headers)
    return b"".join(map(_terminated, lines))


def _git_lines(file: SourceFile) -> list[bytes]:
    """Unlike Python, git does not end a line at a lone carriage return."""
    return io.BytesIO(file.encode()).readlines()


def _terminated(line: bytes) -> bytes:
    if line.endswith(b"\n"):
        return line
    return line + b"\n\\ No newline at end of file\n"


def _header(name: bytes) -> bytes:
    if QUOTED_BY_GIT.search(name):
        return b'"%s"' % QUOTED_BY_GIT.sub(_octal_escape, name)
    if b" " in name:
        # A tab ends a name that has spaces in it.
        return name + b"\t"
    return name


def _octal_escape(match: re.Match[bytes]) -> bytes:
    return b"\\%03o" % ord(match[0])


def is_new(span: Span, before: Sources, after: Sources) -> bool:
    """Whether the span's text lies in lines that the patch has written, and the lines that they replace lacked it."""
    for hunk in hunks(before, after):
        if hunk.path == span.path and span.line in hunk.new:
            replaced = "".join(before[span.path].lines[line - 1] for line in hunk.old)
            return after[span.path].segment(span) not in replaced
    return False
