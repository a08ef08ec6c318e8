"""The one gate through which the user's files are changed.

It replaces several files as one change, keeps their owners and modes, and repairs a change that `kill -9` or a power
cut stopped halfway:

1. Both versions of each file are stored beside it, so that a full disk cannot prevent taking the change back.
2. Each folder gets a journal, which lists all the files.
3. Each new version is moved into place.
4. The journals are removed, and then the stored versions.

So a change is under way exactly while every one of its folders has the journal. That also keeps a journal which came
with someone else's repository from reaching any file outside it.
"""

import contextlib
import errno
import hashlib
import json
import os
import stat
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from .errors import InputError
from .text import SourceFile, Sources, changed_files, shown

PREFIX = ".safegrad-patch"
JOURNAL = f"{PREFIX}.json"

Version = Literal["old", "new"]


def write_patch(old: Sources, new: Sources) -> None:
    """Writes every changed file, or none of them."""
    files = changed_files(old, new)
    try:
        for file in files:
            if obstacle := _obstacle(old[file.path], file):
                raise InputError(f"{shown(file.path)} {obstacle}, so nothing was written")
        replace_files({file.path: file.encode() for file in files})
    except OSError as error:
        raise InputError(f"the patch cannot be written, so no file was changed: {error}") from None


def _obstacle(old: SourceFile, new: SourceFile) -> str | None:
    if not new.parses():
        return "would not parse with the patch"
    stored = old.path.read_bytes()
    if not old.is_stored_as(stored):
        return "changed while safegrad ran"
    if stored != old.encode():
        return f"has characters that {old.encoding} would store differently"
    if is_read_only(old.path):
        return "is read-only"
    return None


@dataclass(frozen=True)
class _Change:
    path: Path
    old: str  # the digest of its contents
    new: str

    def stored(self, version: Version) -> Path:
        """Where a version is kept: beside the file, since a rename cannot cross file systems."""
        name = _digest(os.fsencode(self.path.name))[:16]
        return self.path.with_name(f"{PREFIX}-{name}.{version}")

    @property
    def was_written(self) -> bool:
        return not self.stored("new").exists()


def replace_files(contents: Mapping[Path, bytes]) -> None:
    folders = {path.parent for path in contents}
    with _locked(folders):
        _clear(folders)
        try:
            changes = [_store(path, data) for path, data in contents.items()]
            for folder in folders:
                _write_journal(folder, changes)
        except BaseException:
            _clear(folders)
            raise

        try:
            for change in changes:
                _put(change, "new")
        except BaseException:
            # If this fails too, the journals stay for the next run.
            _bring_to("old", changes)
            _clear(folders)
            raise
        _clear(folders)


def _store(path: Path, new: bytes) -> _Change:
    old = path.read_bytes()
    change = _Change(path, _digest(old), _digest(new))
    _create(change.stored("old"), old)
    _create(change.stored("new"), new)
    return change


def _write_journal(folder: Path, changes: list[_Change]) -> None:
    """Its paths are relative, so that a copy of the project never acts on the original."""
    entries = [[os.path.relpath(change.path, folder), change.old, change.new] for change in changes]
    _create(folder / JOURNAL, json.dumps(entries).encode())


def _create(path: Path, data: bytes) -> None:
    handle = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
    with os.fdopen(handle, "wb") as stream:
        stream.write(data)
        stream.flush()
        os.fsync(handle)


def _put(change: _Change, version: Version) -> None:
    """Moves a stored version into place by a rename, so that no reader sees half a file.

    Where a rename would lose the owner or an ACL, it writes in place instead.
    """
    stored = change.stored(version)
    # A hard link's twin may be a backup, or lie in an installer's cache.
    has_twin = change.path.stat().st_nlink > 1
    if copy_permissions(change.path, stored) or has_twin:
        os.replace(stored, change.path)
        return
    with change.path.open("r+b") as stream:
        stream.write(stored.read_bytes())
        stream.truncate()
        os.fsync(stream.fileno())
    stored.unlink()


def _bring_to(version: Version, changes: list[_Change]) -> None:
    for change in changes:
        if _state(change) not in (version, "edited"):
            _put(change, version)


def _state(change: _Change) -> Literal["old", "new", "torn", "edited"]:
    try:
        data = change.path.read_bytes()
    except OSError:
        return "edited"
    if _digest(data) == change.old:
        return "old"
    if _digest(data) == change.new:
        return "new"
    return "torn" if _is_torn(change, data) else "edited"


def _is_torn(change: _Change, data: bytes) -> bool:
    """Whether a write in place was stopped, and left the start of the new version before the rest of the old."""
    try:
        old = change.stored("old").read_bytes()
        new = change.stored("new").read_bytes()
    except OSError:
        return False
    written = len(os.path.commonprefix([data, new]))
    return data[written:] == old[written:]


def _clear(folders: set[Path]) -> None:
    for folder in folders:
        (folder / JOURNAL).unlink(missing_ok=True)
    for folder in folders:
        for leftover in folder.glob(f"{PREFIX}-*"):
            leftover.unlink()


@contextlib.contextmanager
def _locked(folders: set[Path]) -> Iterator[None]:
    """Keeps another safegrad from taking a change that is under way for one that was cut off."""
    with contextlib.ExitStack() as locks:
        # Two processes that lock in the same order cannot wait for each other.
        for folder in sorted(folders):
            # Some network file systems have no locks.
            with contextlib.suppress(OSError):
                handle = os.open(folder, os.O_RDONLY)
                locks.callback(os.close, handle)
                import fcntl  # Windows has none, and `check` loads this module there too.

                fcntl.flock(handle, fcntl.LOCK_EX)
        yield


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def recover(files: Iterable[Path]) -> list[str]:
    """Settles each change that was cut off in these files' folders, and says what became of it."""
    notes = []
    try:
        for folder in sorted({file.parent for file in files}):
            if any(folder.glob(f"{PREFIX}*")):
                notes += _recover_in(folder)
    except OSError as error:
        raise InputError(f"a patch that was cut off cannot be taken back: {error}") from None
    return notes


def half_written(files: Iterable[Path]) -> list[str]:
    """A message for each change that was cut off in these files' folders. Unlike `recover`, it changes nothing."""
    patches = {tuple(_under_way(folder)) for folder in {file.parent for file in files}}
    advice = "`safegrad fix` completes it or takes it back"
    return sorted(f"a patch to {_names(changes)} was cut off; {advice}" for changes in patches if changes)


def _recover_in(folder: Path) -> list[str]:
    with _locked({folder} | _folders(_read_journal(folder))):
        changes = _under_way(folder)
        notes = [f"a patch to {_names(changes)} was cut off, and {_settle(changes)}"] if changes else []
        _clear({folder} | _folders(changes))
    return notes


def _settle(changes: list[_Change]) -> str:
    """Takes the patch back, for this run to verify afresh. Completes it if the user has built on its written part."""
    if all(_state(change) == "new" for change in changes):
        return "is complete"
    written = [change for change in changes if change.was_written]
    pending = [change for change in changes if not change.was_written]
    if all(_can_bring_to("old", change) for change in written):
        _bring_to("old", changes)
        return "has been taken back"
    is_still_written = all(_state(change) != "old" for change in written)
    if is_still_written and all(_can_bring_to("new", change) for change in pending):
        _bring_to("new", changes)
        return "has been completed"
    return f"its files have been edited since, so they stay as they are; it did not reach {_names(pending)}"


def _can_bring_to(version: Version, change: _Change) -> bool:
    state = _state(change)
    if state == version:
        return True
    return state != "edited" and change.stored(version).exists() and not is_read_only(change.path)


def _under_way(folder: Path) -> list[_Change]:
    changes = _read_journal(folder)
    is_everywhere = all(_read_journal(other) == changes for other in _folders(changes))
    return changes if is_everywhere else []


def _read_journal(folder: Path) -> list[_Change]:
    """The changes that a folder's journal lists. Empty if it has no journal, or only part of one."""
    try:
        entries = json.loads((folder / JOURNAL).read_bytes())
        return [_Change(Path(os.path.normpath(folder / name)), str(old), str(new)) for name, old, new in entries]
    except (OSError, ValueError, TypeError):
        return []


def _folders(changes: list[_Change]) -> set[Path]:
    return {change.path.parent for change in changes}


def _names(changes: Iterable[_Change]) -> str:
    return ", ".join(shown(change.path) for change in changes)


def is_read_only(path: Path) -> bool:
    # The system lets root write anything, and most containers run as root.
    if os.geteuid() == 0 and not path.stat().st_mode & stat.S_IWUSR:
        return True
    return not os.access(path, os.W_OK)


def copy_permissions(original: Path, copy: Path) -> bool:
    """Copies the owner, mode and extended attributes. False if it cannot, as when only root could set that owner."""
    status = original.stat()
    try:
        os.chown(copy, status.st_uid, status.st_gid)
        # Python reads extended attributes only on Linux.
        if not hasattr(os, "listxattr"):
            return False
        _copy_attributes(original, copy)
    except OSError:
        return False
    finally:
        # Last, since a change of owner clears the set-user-ID bit.
        os.chmod(copy, stat.S_IMODE(status.st_mode))
    return True


def _copy_attributes(original: Path, copy: Path) -> None:
    """Copies extended attributes, such as an ACL, and removes any that the new file has inherited from its folder."""
    wanted = _attributes(original)
    present = _attributes(copy)
    for name in present.keys() - wanted.keys():
        os.removexattr(copy, name)
    for name, value in wanted.items():
        if present.get(name) != value:
            os.setxattr(copy, name, value)


def _attributes(path: Path) -> dict[str, bytes]:
    try:
        return {name: os.getxattr(path, name) for name in os.listxattr(path)}
    except OSError as error:
        if error.errno == errno.ENOTSUP:
            return {}
        raise
