"""On a system that cannot confine a run, refuses in Python what the kernel would have refused.

That is the writes of known C libraries, and most other programs.

Python may start if the probe goes with it, and so may compilers and programs that only print. A shell may start if
each command in its text is one of those, and it redirects no output to a file. Whatever cannot be read that way is
refused.
"""

from __future__ import annotations

import contextlib
import errno
import functools
import itertools
import os
import re
import shlex
import shutil
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch

from ..patches import Patches
from ..protocol import PLAN_VARIABLE, Plan, confines_files, confines_network
from .audit import Audit
from .gates import PATH_TYPES
from .notes import Notes
from .overlay import Overlay

CANNOT_EXECUTE = 126  # a shell's exit code
LONGEST_COMMAND = 200

PYTHON = re.compile(r"python[\d.]*")
BOOT = os.path.join("hosts", "boot")  # the folder from which Python loads the probe
SKIPS_BOOT = re.compile(r"-[a-zA-Z]*[IES][a-zA-Z]*")
SHORT_OPTION = re.compile(r"-\w{1,3}")
COMPILER = re.compile(
    r"(.+-)?(cc|c\+\+|gcc|g\+\+|clang|clang\+\+|icpx|nvcc|hipcc|ptxas|cuobjdump|nvdisasm|as|ld|objcopy|ninja)(-[\d.]+)?"
)
SHELLS = ("sh", "bash", "dash", "ksh", "zsh")
# Each of these runs the command that follows it, or is a word of the shell that comes before one.
WRAPPERS = "! { command do elif else env exec if nice nohup stdbuf taskset then time timeout until while"
HARMLESS = (
    ": [ [[ } basename break cat cd continue cut date dirname done echo exit export false fi file for free getconf "
    "grep head hostname id ldd local ls lscpu nproc nvidia-smi printenv printf pwd readlink realpath return rocm-smi "
    "seq set shift sleep tail test tr true ulimit uname unset wait wc which whoami"
)
# Programs that only print when they are given one of these first.
QUERIES = {
    "git": ("describe", "diff", "log", "ls-files", "rev-parse", "show", "status", "version"),
    "ldconfig": ("-p",),
    "openssl": ("sha256", "sha512"),
}
ASSIGNMENT = re.compile(r"(\w+)=(.*)", re.DOTALL)
OPTION = re.compile(r"-.*|[\d.,-]+[smh]?")  # of a wrapper, as in `timeout 5m`
VARIABLE = re.compile(r"\$(\w+)|\$\{(\w+)(?::?-([^}]*))?\}")
SUBSTITUTION = re.compile(r"\$\(([^()]*)\)|`([^`]*)`")
ARITHMETIC = re.compile(r"\$\(\([^()`]*\)\)")
# A comment, an operator, or a word with its quotes.
TOKEN = re.compile(r"""#[^\n]*|\d*(?:&>>?|>[>&|]?|<[<>&]*)|[;&|()\n]|(?:'[^']*'|"(?:\\.|[^"\\])*"|\\.|[^\s;&|()<>])+""")
HARMLESS_OUTPUT = re.compile(r"\d|-|/dev/(null|stdout|stderr)")
UNKNOWN = "UNKNOWN"  # in place of what a command prints
MOST_NESTED = 8
SHEBANG_BYTES = 256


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


def refused_part(command: Sequence[str], variables: Mapping[str, str], folder: str) -> str | None:
    """The first thing that a command would do and may not, in a few words."""
    return next(_Reading(dict(variables), folder).of_command(list(command)), None)


class _Reading:
    """Each method yields the parts that are refused."""

    def __init__(self, variables: dict[str, str], folder: str) -> None:
        self.variables = variables
        self.folder = folder
        self.depth = 0

    def of_command(self, words: list[str]) -> Iterator[str]:
        words = self._without_wrappers(words)
        if not words:
            return
        name, arguments = os.path.basename(words[0]), words[1:]
        if name == "export":
            self._without_wrappers(arguments)
        elif name == "cd" and arguments:
            self.folder = os.path.join(self.folder, arguments[-1])
        elif name in SHELLS:
            yield from self._of_shell(words)
        elif name in ("source", ".") and arguments:
            yield from self._of_script(arguments[0], words)
        elif PYTHON.fullmatch(name):
            options = itertools.takewhile(lambda word: word.startswith("-"), arguments)
            if any(map(SKIPS_BOOT.fullmatch, options)) or not self._passes_probe_on():
                yield self._shown(words)
        elif not _is_allowed(name, arguments):
            yield from self._of_other_program(words)

    def _passes_probe_on(self) -> bool:
        return PLAN_VARIABLE in self.variables and BOOT in self.variables.get("PYTHONPATH", "")

    def _shown(self, words: list[str]) -> str:
        """Only short options and the names of files, since any other argument may be a password."""
        for index, word in enumerate(words[1:], 1):
            if not SHORT_OPTION.fullmatch(word) and not os.path.lexists(os.path.join(self.folder, word)):
                return shlex.join(words[:index]) + " ..."
        return shlex.join(words)

    def _without_wrappers(self, words: list[str]) -> list[str]:
        """Also keeps the variables that they set."""
        for index, word in enumerate(words):
            if assignment := ASSIGNMENT.fullmatch(word):
                self.variables[assignment[1]] = assignment[2]
            elif word in ("-i", "-u"):  # with these, `env` drops variables
                self.variables.pop(PLAN_VARIABLE, None)
            elif os.path.basename(word) not in WRAPPERS.split() and not OPTION.fullmatch(word):
                return words[index:]
        return []

    def _of_shell(self, words: list[str]) -> Iterator[str]:
        options = [word for word in words[1:] if word.startswith("-")]
        operands = [word for word in words[1:] if word not in options]
        if not operands:
            yield self._shown(words)
        elif any(re.fullmatch(r"-\w*c\w*", option) for option in options):
            yield from self._nested(self._of_text, operands[0])
        else:
            yield from self._of_script(operands[0], words)

    def _of_other_program(self, words: list[str]) -> Iterator[str]:
        """`torchrun` and `accelerate` are Python scripts."""
        path = words[0]
        if os.sep not in path:
            path = shutil.which(path, path=self.variables.get("PATH"))
        if path is None or not os.path.isfile(os.path.join(self.folder, path)):
            # The shell may yet find it, by a variable or in a folder that could not be worked out.
            yield self._shown(words)
            return
        first_line = self._read(path, SHEBANG_BYTES).partition("\n")[0]
        interpreters = [os.path.basename(word) for word in first_line[2:].split() if first_line.startswith("#!")]
        if any(name in SHELLS for name in interpreters):
            yield from self._of_script(path, words)
        elif not any(map(PYTHON.fullmatch, interpreters)) or not self._passes_probe_on():
            yield self._shown(words)

    def _of_script(self, path: str, words: list[str]) -> Iterator[str]:
        text = self._read(path)
        if not text:
            yield self._shown(words)
        elif not path.endswith("bin/activate"):  # that of a virtual environment only sets variables
            yield from self._nested(self._of_text, text)

    def _read(self, path: str, size: int = -1) -> str:
        with contextlib.suppress(OSError), open(os.path.join(self.folder, path), "rb") as stream:
            return os.fsdecode(stream.read(size))
        return ""

    def _nested(self, read: Callable[[str], Iterator[str]], text: str) -> Iterator[str]:
        """A script may run itself."""
        self.depth += 1
        yield from read(text) if self.depth <= MOST_NESTED else ["a script that runs itself"]
        self.depth -= 1

    def _of_text(self, text: str) -> Iterator[str]:
        text = ARITHMETIC.sub("0", text.replace("\\\n", " "))
        text = re.sub(r"(?m)^\s*#.*", "", text)
        while inner := SUBSTITUTION.search(text):
            yield from self._of_text(inner[1] or inner[2] or "")
            text = text[: inner.start()] + UNKNOWN + text[inner.end() :]
        if "$(" in text:
            yield "$(...)"

        words: list[str] = []
        tokens = iter([*TOKEN.findall(text), "\n"])
        for token in tokens:
            if token in (";", "&", "|", "(", ")", "\n"):
                yield from self.of_command(words)
                words = []
            elif re.match(r"\d*(&?>|<)", token):
                target = " ".join(self._expanded(next(tokens)))
                if "<<" in token or (">" in token and not HARMLESS_OUTPUT.fullmatch(target)):
                    yield f"... {token} {target}"
            elif not token.startswith("#"):
                words += self._expanded(token)

    def _expanded(self, token: str) -> list[str]:
        """A variable that is not known stays as it is, and so names no program."""

        def value(found: re.Match[str]) -> str:
            return self.variables.get(found[1] or found[2]) or found[3] or found[0]

        text = VARIABLE.sub(value, token)
        with contextlib.suppress(ValueError):
            return shlex.split(text)
        return [text]


def _is_allowed(name: str, arguments: list[str]) -> bool:
    if COMPILER.fullmatch(name) or name in HARMLESS.split():
        return True
    return bool(arguments) and arguments[0] in QUERIES.get(name, ())
