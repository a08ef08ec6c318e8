"""Reads files as they were at a git revision."""

import subprocess
from pathlib import Path

from ...source.discovery import SUFFIXES, decode
from ...source.errors import InputError
from ...source.text import Sources


def commit_of(revision: str, root: Path) -> str:
    # `--end-of-options` keeps a revision that starts with a dash from being read as a flag.
    arguments = ("rev-parse", "--verify", "--end-of-options", f"{revision}^{{commit}}")
    return _git(_folder(root), *arguments).decode().strip()


def sources_at(commit: str, root: Path, current: Sources) -> Sources:
    """The files of `current` that the commit has, and the Python files deleted since."""
    folder = _folder(root)
    wanted = "." if root.is_dir() else root.name
    listing = _git(folder, "ls-tree", "-r", "-z", "--name-only", commit, "--", wanted)
    sources = {}
    for name in _fields(listing):
        file = folder / name
        if file in current or (file.suffix in SUFFIXES and not file.exists()):
            sources[file] = decode(file, _contents(commit, folder, name))
    return sources


def is_unchanged(commit: str, root: Path, file: Path) -> bool:
    """An untracked file counts as unchanged: it is there for both versions."""
    return not _git(_folder(root), "diff", "--name-only", commit, "--", str(file))


def other_files_at(commit: str, folder: Path, scratch: Path) -> dict[Path, Path | None]:
    """The tracked files, other than Python, that have changed since.

    Each maps to a copy of it as it was, or to None if it is new.
    """
    flags = ("--name-status", "--no-renames", "--relative", "-z")
    fields = _fields(_git(folder, "diff", *flags, commit, "--", "."))
    found: dict[Path, Path | None] = {}
    # Statuses and names alternate, and an empty field follows the last.
    for status, name in zip(fields[::2], fields[1::2], strict=False):
        file = folder / name
        if file.suffix in SUFFIXES or file.name.startswith("."):
            continue
        if file.is_dir() or file.is_symlink():
            continue
        found[file] = None
        if status != "A":
            copy = scratch / str(len(found))
            copy.write_bytes(_contents(commit, folder, name))
            found[file] = copy
    return found


def _folder(root: Path) -> Path:
    return root if root.is_dir() else root.parent


def _fields(output: bytes) -> list[str]:
    return output.decode(errors="surrogateescape").split("\0")


def _contents(commit: str, folder: Path, name: str) -> bytes:
    """With `--filters`, as a checkout would write them, line ends included."""
    return _git(folder, "cat-file", "--filters", f"{commit}:./{name}")


def _git(folder: Path, *arguments: str) -> bytes:
    command = ["git", "--literal-pathspecs", *arguments]
    try:
        return subprocess.run(command, cwd=folder, capture_output=True, check=True).stdout
    except FileNotFoundError:
        raise InputError("--against needs git") from None
    except subprocess.CalledProcessError as error:
        reason = error.stderr.decode(errors="replace").strip()
        raise InputError(f"git cannot read that revision: {reason}") from None
