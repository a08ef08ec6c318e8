"""A source file's text, places in it, and edits to it."""

import ast
import contextlib
import io
import re
import resource
import symtable
import tokenize
import warnings
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate, islice
from pathlib import Path

from .errors import InputError

SUFFIXES = (".py", ".ipynb")
# Python's parser takes seconds and hundreds of megabytes for this much.
MOST_CODE_BYTES = 5_000_000

BYTES_PER_TOKEN = 500  # at the parser's peak, as measured on long lists
# Near enough to Python's tokens, and much quicker than `tokenize`.
TOKEN = re.compile(r"""(?s:'{3}.*?'{3}|"{3}.*?"{3})|'[^'\n]*'|"[^"\n]*"|#.*|[\w.]+|\S""")


@dataclass(frozen=True, order=True)
class Span:
    """A place as `ast` counts it: lines from 1, and columns in UTF-8 bytes from 0.

    The columns are -1 when only the line is known.
    """

    path: Path
    line: int
    column: int
    end_line: int
    end_column: int

    def contains(self, other: "Span") -> bool:
        if self.path != other.path:
            return False
        if other.column < 0:
            return self.line <= other.line <= self.end_line
        if (other.line, other.column) < (self.line, self.column):
            return False
        return (other.end_line, other.end_column) <= (self.end_line, self.end_column)


@dataclass(frozen=True, order=True)
class Edit:
    """Replaces the characters from `start` up to `end`."""

    path: Path
    start: int
    end: int
    text: str


@dataclass(frozen=True)
class SourceFile:
    """Text exactly as it is stored: line ends are not translated."""

    path: Path
    text: str
    encoding: str = "utf-8"

    @classmethod
    def decode(cls, path: Path, data: bytes) -> "SourceFile":
        try:
            encoding, _ = tokenize.detect_encoding(io.BytesIO(data).readline)
            return cls(path, data.decode(encoding), encoding)
        except UnicodeDecodeError as error:
            line = len(error.object[: error.end].splitlines())
            raise InputError(f"{shown(path)}:{line}: not valid {error.encoding}: {error.reason}") from None
        except (SyntaxError, LookupError, UnicodeError) as error:
            raise InputError(f"{shown(path)}:1: cannot be decoded: {error}") from None

    def encode(self) -> bytes:
        return self.text.encode(self.encoding)

    @cached_property
    def lines(self) -> list[str]:
        # str.splitlines also breaks at form feeds, which Python does not.
        return io.StringIO(self.text, newline="").readlines()

    @cached_property
    def line_starts(self) -> list[int]:
        return [0, *accumulate(map(len, self.lines))]

    @cached_property
    def tree(self) -> ast.Module:
        refuse_if_out_of_memory(self.path, self.text)
        try:
            return parse(self.text)
        except SyntaxError as error:
            raise InputError(f"{self.place(error.lineno)}: syntax error: {error.msg}") from None

    def check_syntax(self) -> None:
        """Raises what `tree` would. Most of a large project's trees are never needed, and take thrice as long."""
        refuse_if_out_of_memory(self.path, self.text)
        try:
            with warnings.catch_warnings(action="ignore"):
                symtable.symtable(self.text, "", "exec")
        except (SyntaxError, RecursionError, MemoryError, SystemError, ValueError):
            _ = self.tree

    def place(self, line: int | None) -> str:
        """`train.py:3`, or `train.ipynb:cell 2:3`."""
        if not line:
            return shown(self.path)
        cell, line = self.cell_and_line(line)
        if cell:
            return f"{shown(self.path)}:cell {cell}:{line}"
        return f"{shown(self.path)}:{line}"

    def cell_and_line(self, line: int) -> tuple[int | None, int]:
        """Where the user sees a line of the text: only a notebook has cells."""
        return None, line

    def shown_character(self, line: int, column: int) -> int:
        """As `character`, in the line that the user sees: a notebook's may start with a magic."""
        return self.character(line, column)

    def as_written(self, text: str) -> str:
        """Whole lines of the text, as the user sees them."""
        return text

    def is_stored_as(self, data: bytes) -> bool:
        return self.decode(self.path, data) == self

    def parses(self) -> bool:
        try:
            _ = self.tree
        except InputError:
            return False
        return True

    def character(self, line: int, column: int) -> int:
        """The index in its line of the character at a byte column."""
        bytes_before = self.lines[line - 1].encode()[: max(column, 0)]
        return len(bytes_before.decode(errors="ignore"))

    def offset(self, line: int, column: int) -> int:
        return self.line_starts[line - 1] + self.character(line, column)

    def segment(self, span: Span) -> str:
        if span.column < 0:
            return self.lines[span.line - 1].strip()
        start = self.offset(span.line, span.column)
        end = self.offset(span.end_line, span.end_column)
        return self.text[start:end]

    def edited(self, edits: Iterable[Edit]) -> "SourceFile":
        pieces = []
        position = 0
        for edit in sorted(edits, key=lambda edit: (edit.start, edit.end)):
            if edit.start < position:
                raise ValueError(f"overlapping edits in {self.path}")
            pieces += [self.text[position : edit.start], edit.text]
            position = edit.end
        return replace(self, text="".join(pieces) + self.text[position:])


Sources = Mapping[Path, SourceFile]


def parse(text: str) -> ast.Module:
    """Raises SyntaxError for every text that Python refuses."""
    try:
        with warnings.catch_warnings(action="ignore"):
            return ast.parse(text)
    except RecursionError:
        raise SyntaxError("nested too deeply for Python's parser") from None
    except (MemoryError, SystemError):
        # The parser has one error for a full stack and for a full memory, and at times sets none.
        raise SyntaxError("nested too deeply for Python's parser, or too large for the memory") from None
    except ValueError as error:
        raise SyntaxError(str(error)) from None


def refuse_if_large(path: Path, size: int, most: int = MOST_CODE_BYTES) -> None:
    if size > most:
        raise InputError(f"{shown(path)}: larger than the limit of {most // 10**6} MB; leave it out with --exclude")


def refuse_if_out_of_memory(path: Path, text: str) -> None:
    if is_too_large_to_parse(text):
        advice = "raise the limit, or leave it out with --exclude"
        raise InputError(f"{shown(path)}: too large to parse within the limit on memory; {advice}")


def apply_edits(sources: Sources, edits: Iterable[Edit]) -> Sources:
    """An edit that is given twice is made once. Raises ValueError if edits overlap."""
    by_path: dict[Path, list[Edit]] = {}
    for edit in dict.fromkeys(edits):
        by_path.setdefault(edit.path, []).append(edit)

    patched = dict(sources)
    for path, file_edits in by_path.items():
        patched[path] = sources[path].edited(file_edits)
    return patched


def changed_files(old: Sources, new: Sources) -> list[SourceFile]:
    return [file for path, file in new.items() if path not in old or old[path].text != file.text]


def shown(path: Path) -> str:
    """The path as the user would type it."""
    return str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path)


def module_path(path: Path) -> Path:
    """`pkg/ops` for `pkg/ops.py`, and `pkg` for `pkg/__init__.py`."""
    return path.parent if path.name == "__init__.py" else path.with_suffix("")


def is_too_large_to_parse(text: str) -> bool:
    """Whether parsing would exceed the limit on memory. Trying it would be slow, and leave Python unable to go on."""
    spare = _spare_bytes()
    if spare is None:
        return False
    most_tokens = max(spare, 0) // BYTES_PER_TOKEN
    if len(text) <= most_tokens:
        return False
    return any(islice(TOKEN.finditer(text), most_tokens, None))


def _spare_bytes() -> int | None:
    """None without a limit, such as that of `ulimit -v`."""
    limit, _ = resource.getrlimit(resource.RLIMIT_AS)
    if limit == resource.RLIM_INFINITY:
        return None
    used = 0
    with contextlib.suppress(OSError), open("/proc/self/statm", "rb") as stream:
        used = int(stream.read().split()[0]) * resource.getpagesize()
    return limit - used
