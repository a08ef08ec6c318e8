"""Reads the files that a run has left in its scratch space, each into a form that another run's can be compared with.

A checkpoint becomes text: a line for each key, with its number or with a sample of its tensor. That needs no torch,
and runs none of the code that a pickle names.
"""

import ast
import codecs
import hashlib
import io
import math
import os
import pickle
import stat
import struct
import zipfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, ClassVar

from ...probe.protocol import SCRATCH_NAME

MOST_FILES = 500  # whose contents are read
MOST_BYTES = 2**20  # of a text or a pickle; of other files, that much of each end is read
SAMPLES = 8  # elements of a tensor
DEEPEST = 12  # containers in each other
ARCHIVE = b"PK\x03\x04"
ARRAY = b"\x93NUMPY"
# A copy of the source differs by the patch itself, and so does an exported graph. TensorBoard's files hold the time.
INCOMPARABLE = ("*.py", "*.pyc", "*.ipynb", "*.onnx", "*.pt2", "events.out.tfevents.*")
CACHES = ("__pycache__", ".pytest_cache")
# As `struct` names the elements of torch's storages, and of numpy's arrays.
STORAGE_FORMATS = {
    "DoubleStorage": "d",
    "FloatStorage": "f",
    "HalfStorage": "e",
    "LongStorage": "q",
    "IntStorage": "i",
    "ShortStorage": "h",
    "CharStorage": "b",
    "ByteStorage": "B",
    "BoolStorage": "B",
}
ARRAY_FORMATS = {"f8": "d", "f4": "f", "f2": "e", "i8": "q", "i4": "i", "i2": "h", "i1": "b", "u1": "B", "b1": "B"}


@dataclass(frozen=True)
class SavedFile:
    lines: tuple[str, ...] = ()
    digest: str = ""  # in place of the lines, where the format is not known
    is_text: bool = False  # or else its lines are an outline, each with a key and a value
    is_long: bool = False  # whether the text goes on beyond these lines


def read(scratch: Path, folder: Path) -> dict[str, SavedFile]:
    """By their names, which are relative to the program's `folder` where they lie in it."""
    found: dict[str, Path] = {}
    for path in _files_in(scratch / "files"):
        name = Path(os.sep, path.relative_to(scratch / "files"))
        found[str(name.relative_to(folder) if name.is_relative_to(folder) else name)] = path
    for path in _files_in(scratch / "tmp"):
        found[str(SCRATCH_NAME / path.relative_to(scratch))] = path

    files = dict.fromkeys(sorted(found), SavedFile())
    for name in list(files)[:MOST_FILES]:
        files[name] = _contents(found[name], str(scratch))
    return files


def _files_in(root: Path) -> Iterator[Path]:
    for folder, folders, names in os.walk(root):
        folders[:] = [name for name in folders if name not in CACHES]
        for name in names:
            path = Path(folder, name)
            is_readable = stat.S_ISREG(path.lstat().st_mode) and os.access(path, os.R_OK)
            if is_readable and not any(map(path.match, INCOMPARABLE)):
                yield path


def _contents(path: Path, scratch: str) -> SavedFile:
    with path.open("rb") as stream:
        start = stream.read(MOST_BYTES)
        stream.seek(0)
        is_text = not start.startswith((ARCHIVE, ARRAY, pickle.PROTO))
        try:
            lines = _text_lines(start) if is_text else list(_outline_of(stream, start))
        except Exception:  # Whatever a parser makes of another format, or of half a file.
            return SavedFile(digest=_digest(stream))
    placed = tuple(line.replace(scratch, SCRATCH_NAME) for line in lines)
    return SavedFile(placed, is_text=is_text, is_long=is_text and len(start) == MOST_BYTES)


def _digest(stream: IO[bytes]) -> str:
    size = stream.seek(0, os.SEEK_END)
    digest = hashlib.sha256(str(size).encode())
    for start in (0, max(size - MOST_BYTES, 0)):
        stream.seek(start)
        digest.update(stream.read(MOST_BYTES))
    return digest.hexdigest()


def _text_lines(start: bytes) -> list[str]:
    if b"\0" in start:
        raise ValueError("it is no text")
    # The last character may be cut in two.
    return codecs.getincrementaldecoder("utf-8")().decode(start).splitlines()


def _outline_of(stream: IO[bytes], start: bytes) -> Iterator[str]:
    if start.startswith(ARCHIVE):
        yield from _archive_lines(zipfile.ZipFile(stream))
    elif start.startswith(ARRAY):
        yield _array_line(stream)
    else:
        yield from _outline("", _Unpickler(start, None).load())


def _archive_lines(archive: zipfile.ZipFile) -> Iterator[str]:
    """That of `torch.save`, or of `numpy.savez`."""
    names = archive.namelist()
    pickles = [name for name in names if name.endswith("/data.pkl")]
    if pickles:
        yield from _outline("", _Unpickler(archive.read(pickles[0]), archive).load())
        return
    for name in sorted(names):
        with archive.open(name) as member:
            yield f"{name}: {_array_line(member)}"


def _array_line(stream: IO[bytes]) -> str:
    version = stream.read(8)[6]
    length = int.from_bytes(stream.read(2 if version == 1 else 4), "little")
    header = ast.literal_eval(stream.read(length).decode())
    shape = header["shape"]
    element = struct.Struct("<" + ARRAY_FORMATS[header["descr"][1:]])
    return _sample_line(stream, stream.tell(), element, shape, _spread(math.prod(shape)))


def _spread(count: int) -> list[int]:
    """Positions from the first to the last."""
    if count <= SAMPLES:
        return list(range(count))
    return [number * (count - 1) // (SAMPLES - 1) for number in range(SAMPLES)]


def _sample_line(stream: IO[bytes], start: int, element: struct.Struct, shape: Any, positions: list[int]) -> str:
    words = ["x".join(map(str, shape))] if shape else []
    for position in positions:
        stream.seek(start + position * element.size)
        [value] = element.unpack(stream.read(element.size))
        words.append(repr(value))
    return " ".join(words)


class _Call:
    """What a pickle gets in place of each class or function that it names. It only keeps what it is given."""

    name: ClassVar[str] = ""
    arguments: tuple[Any, ...]
    members: dict[Any, Any]

    def __new__(cls, *arguments: Any, **_: Any) -> "_Call":
        call = super().__new__(cls)
        call.arguments = arguments
        call.members = {}
        return call

    def __setitem__(self, key: Any, value: Any) -> None:
        self.members[key] = value

    def append(self, value: Any) -> None:
        self.members[len(self.members)] = value

    def __setstate__(self, state: Any) -> None:
        # That of a `state_dict` has the versions of the modules, and a module's has its flags.
        if isinstance(state, dict):
            self.members |= {key: value for key, value in state.items() if key not in ("_metadata", "inplace")}
        else:
            self.append(state)


@dataclass(frozen=True)
class _Storage:
    stream: IO[bytes]
    start: int
    kind: str


class _Unpickler(pickle.Unpickler):
    def __init__(self, data: bytes, archive: zipfile.ZipFile | None) -> None:
        super().__init__(io.BytesIO(data))
        self.archive = archive

    def find_class(self, module: str, name: str) -> Any:
        return type("Call", (_Call,), {"name": name})

    def persistent_load(self, pid: Any) -> _Storage:
        """torch stores each one as it is, behind a header that gives its own length."""
        assert self.archive is not None and self.archive.fp is not None
        _, kind, key, *_ = pid
        root = self.archive.filelist[0].filename.partition("/")[0]
        header = self.archive.getinfo(f"{root}/data/{key}").header_offset
        stream = self.archive.fp
        stream.seek(header)
        fields = struct.Struct("<26xHH")
        lengths = fields.unpack(stream.read(fields.size))
        return _Storage(stream, header + fields.size + sum(lengths), kind.name)


def _outline(path: str, value: Any, depth: int = DEEPEST) -> Iterator[str]:
    leaf = _leaf(value)
    if leaf is not None:
        yield f"{path}: {leaf}" if path else leaf
    elif depth:
        for key, member in _members(value):
            yield from _outline(f"{path}/{key}" if path else str(key), member, depth - 1)


def _members(value: Any) -> list[tuple[Any, Any]]:
    if isinstance(value, _Call):
        return [*enumerate(value.arguments), *_members(value.members)]
    if isinstance(value, dict):
        return [(_leaf(key), member) for key, member in value.items()]
    return list(enumerate(value)) if isinstance(value, list | tuple) else []


def _leaf(value: Any) -> str | None:
    """A tensor of one number reads as that number, whether or not it requires grad."""
    match value:
        case None | int() | float() | str():
            return str(value)
        case _Call(name="_rebuild_parameter", arguments=[data, *_]):
            return _leaf(data)
        case _Call(name="_rebuild_tensor_v2", arguments=[_Storage() as storage, offset, shape, strides, *_]):
            return _tensor_line(storage, offset, shape, strides)
        # numpy's scalar, and its array as two protocols write it.
        case (
            _Call(name="scalar", arguments=[dtype, data])
            | _Call(name="_reconstruct", members={0: [_, _, dtype, _, data]})
            | _Call(name="_frombuffer", arguments=[data, dtype, *_])
        ):
            return _buffer_line(dtype.arguments[0], data)
    return None


def _buffer_line(kind: str, data: Any) -> str:
    if kind not in ARRAY_FORMATS:
        return "an array"
    if isinstance(data, _Call):
        # The protocol of `torch.save` has no bytes, and calls `encode` on a string, or `bytes` on nothing.
        data = "".join(data.arguments[:1]).encode("latin1")
    element = struct.Struct("<" + ARRAY_FORMATS[kind])
    return _sample_line(io.BytesIO(data), 0, element, (), _spread(len(data) // element.size))


def _tensor_line(storage: _Storage, offset: int, shape: tuple[int, ...], strides: tuple[int, ...]) -> str:
    known = STORAGE_FORMATS.get(storage.kind)
    positions = []
    for index in _spread(math.prod(shape) if known else 0):
        position = offset
        for size, stride in zip(reversed(shape), reversed(strides), strict=True):
            index, within = divmod(index, size)
            position += within * stride
        positions.append(position)
    return _sample_line(storage.stream, storage.start, struct.Struct(f"<{known or 'B'}"), shape, positions)
