"""Puts a *gate* in place of each function that takes a path. A gate passes its calls on until a run redirects it.

Many modules keep such a function under a name of their own, as `bz2` and numpy keep `open`. So the gates go in before
torch is imported, and this module must not import it.
"""

from __future__ import annotations

import contextlib
import fcntl
import functools
import io
import os
import sys
from collections.abc import Callable, Iterator
from types import FunctionType, ModuleType, SimpleNamespace
from typing import Any

from ..patches import Patches

CHANGING = ("chmod", "chown", "lchown", "removexattr", "setxattr", "truncate", "utime")
READING = ("access", "getxattr", "listxattr", "stat", "statvfs")
CREATING = ("mkdir", "mkfifo", "mknod")
LISTING = ("listdir", "scandir")
REMOVING = ("remove", "rmdir", "unlink")
MOVING = ("rename", "replace")
OTHERS = ("chdir", "getcwd", "link", "lstat", "open", "readlink", "symlink")
NAMES = (*CHANGING, *READING, *CREATING, *LISTING, *REMOVING, *MOVING, *OTHERS)
LONGEST_PATH = 1024  # on macOS
# `shutil` looks a function up in these before it uses an option.
CAPABILITIES = (os.supports_dir_fd, os.supports_effective_ids, os.supports_fd, os.supports_follow_symlinks)

# Only Linux has those for extended attributes.
_ORIGINALS = {"open_file": io.open, **{name: getattr(os, name) for name in NAMES if hasattr(os, name)}}
# A signal can interrupt these while they wait for the monitor. Python repeats only an `open` by itself.
_INTERRUPTIBLE = (*CHANGING, *CREATING, *REMOVING, *MOVING, "link", "symlink")

PATH_TYPES = (str, bytes, os.PathLike)


def _persistent(function: Callable[..., Any]) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        while True:
            with contextlib.suppress(InterruptedError):
                return function(*args, **kwargs)

    return call


# The functions behind the gates.
real = SimpleNamespace(**_ORIGINALS)
vars(real).update({name: _persistent(_ORIGINALS[name]) for name in _INTERRUPTIBLE if name in _ORIGINALS})


class Gate:
    """Stands in for a built-in function. A Python function would not do: as a class's attribute, it gets `self`."""

    def __init__(self, function: Callable[..., Any]) -> None:
        functools.update_wrapper(self, function)
        self.target = function

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.target(*args, **kwargs)

    def __reduce__(self) -> str:
        """It is pickled and copied by its name, as a function is."""
        return vars(self)["__qualname__"]


GATES = {name: Gate(function) for name, function in _ORIGINALS.items()}
_BY_FUNCTION = {id(function): GATES[name] for name, function in _ORIGINALS.items()}


def mode_of(path: str) -> int:
    """On the real file system, and that of a link itself. 0 for a path that does not exist."""
    try:
        return real.lstat(path).st_mode
    except (OSError, ValueError):
        return 0


def path_of(descriptor: int) -> str:
    if sys.platform == "darwin":
        return os.fsdecode(fcntl.fcntl(descriptor, fcntl.F_GETPATH, bytes(LONGEST_PATH)).rstrip(b"\0"))
    return real.readlink(f"/proc/self/fd/{descriptor}")


def install(patches: Patches) -> None:
    """Also in each module that is loaded already: among its globals, its classes' attributes and their defaults."""
    if isinstance(os.stat, Gate):
        return
    for capable in CAPABILITIES:
        gates = {_BY_FUNCTION[id(function)] for function in capable if id(function) in _BY_FUNCTION}
        capable.update(gates)
        patches.on_undo(capable.difference_update, gates)
    for module in list(sys.modules.values()):
        if issubclass(type(module), ModuleType):
            _install_in_module(patches, module)


def _install_in_module(patches: Patches, module: ModuleType) -> None:
    # Any other way to its globals would make a lazy module load.
    members = object.__getattribute__(module, "__dict__")
    _install_among(patches, module, members)
    for member in list(members.values()):
        if issubclass(type(member), type) and vars(member).get("__module__") == members.get("__name__"):
            _install_among(patches, member, vars(member))


def _install_among(patches: Patches, owner: Any, members: Any) -> None:
    for name, member in list(members.items()):
        if type(member) is staticmethod:
            member = member.__func__
        if id(member) in _BY_FUNCTION:
            patches.replace(owner, name, _BY_FUNCTION[id(member)])
        elif type(member) is FunctionType:
            _install_in_defaults(patches, member)


def _install_in_defaults(patches: Patches, function: FunctionType) -> None:
    defaults = function.__defaults__ or ()
    if any(id(default) in _BY_FUNCTION for default in defaults):
        gated = tuple(_BY_FUNCTION.get(id(default), default) for default in defaults)
        patches.replace(function, "__defaults__", gated)


def error(code: int, path: Any) -> OSError:
    return OSError(code, os.strerror(code), os.fspath(path))


@contextlib.contextmanager
def naming(*paths: Any) -> Iterator[None]:
    """An error names the paths as the program gave them."""
    try:
        yield
    except OSError as raised:
        for attribute, path in zip(("filename", "filename2"), paths):
            if isinstance(path, PATH_TYPES) and raised.errno is not None:
                setattr(raised, attribute, os.fspath(path))
        raise
