"""On a system that cannot confine a run, refuses in Python what the kernel would have refused."""

from __future__ import annotations

import errno
import functools
import os
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from ..patches import Patches
from ..protocol import Plan, confines_files, confines_network
from .audit import Audit
from .errors import PATH_TYPES
from .notes import Notes
from .overlay import Overlay
from .programs import refused_part

CANNOT_EXECUTE = 126  # a shell's exit code
LONGEST_COMMAND = 200


def refuses_programs(plan: Plan) -> bool:
    means = plan["confinement"]
    is_confined = confines_files(means) and (plan["allows_network"] or confines_network(means))
    return not is_confined and not plan["allows_unconfined"]


def check_program(notes: Notes, command: Sequence[Any], variables: Mapping[Any, Any] | None, folder: Any) -> None:
    """Raises for a command that may not start."""
    words = [os.fsdecode(word) for word in command]
    environment = {os.fsdecode(name): os.fsdecode(value) for name, value in (variables or os.environ).items()}
    part = refused_part(words, environment, os.fsdecode(folder or os.curdir))
    if part is not None:
        part = " ".join(part.split())[:LONGEST_COMMAND]
        notes.add("program", part)
        raise PermissionError(errno.EACCES, f"safegrad refused to run `{part}`")


def refuse_programs(patches: Patches, audit: Audit) -> None:
    notes = audit.scratch.notes
    system = os.system

    @functools.wraps(system)
    def system_that_never_raises(command: Any) -> int:
        try:
            return system(command)
        except PermissionError as error:
            print(error.strerror, file=sys.stderr)
            return CANNOT_EXECUTE << 8

    def check_start(path: Any, arguments: Sequence[Any], variables: Any, folder: Any = None) -> None:
        check_program(notes, [path, *arguments[1:]], variables, folder)

    patches.replace(os, "system", system_that_never_raises)
    audit.checks = {
        "os.system": lambda text: check_program(notes, ["sh", "-c", text], None, None),
        "os.exec": check_start,
        "os.posix_spawn": check_start,
        "subprocess.Popen": lambda path, arguments, folder, variables: check_start(path, arguments, variables, folder),
    }


def refuse_native_writes(patches: Patches, audit: Audit, overlay: Overlay) -> None:
    """Python never learns what a C library opens, so this covers only the functions that are known to write."""

    def guard(owner: Any, name: str, written: Callable[..., Any]) -> None:
        """`written` takes the function's arguments, and gives the path that it would write to, if any."""
        function = getattr(owner, name, None)
        if function is None:
            return

        @functools.wraps(function)
        def checked(*args: Any, **kwargs: Any) -> Any:
            path = written(*args, **kwargs)
            if isinstance(path, PATH_TYPES):
                audit.require_writable(os.path.realpath(path))
            return function(*args, **kwargs)

        patches.replace(owner, name, checked)

    def shared_file(filename: Any, shared: Any = False, *_: Any, **__: Any) -> Any:
        return shared and filename

    def hdf5_file(name: Any, mode: str, *_: Any, **__: Any) -> Any:
        return mode != "r" and name

    def image_file(filename: Any, *_: Any, **__: Any) -> Any:
        return filename

    guard(torch, "from_file", shared_file)
    overlay.once_imported("h5py._hl.files", lambda module: guard(module, "make_fid", hdf5_file))
    overlay.once_imported("cv2", lambda module: guard(module, "imwrite", image_file))
