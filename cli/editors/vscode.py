"""`safegrad init vscode`: adds safegrad's tasks to .vscode/tasks.json."""

import json
from pathlib import Path
from typing import Any

from ...source.errors import InputError
from ...source.text import shown
from ...source.writing import is_read_only, replace_files
from . import jsonc

VERSION = "2.0.0"
# A finding in `--output-format concise`. VS Code compiles this as a JavaScript pattern.
FINDING = r"^(.+?)(?::cell \d+)?:(\d+):(\d+): (SG\d+) (.*)$"


def _task(action: str, arguments: list[str], severity: str) -> dict[str, Any]:
    return {
        "label": f"safegrad: {action}",
        # A process takes its arguments as they are; a shell would split a path at its spaces.
        "type": "process",
        "command": "${command:python.interpreterPath}",
        "args": ["-m", "safegrad", *arguments, "--output-format", "concise"],
        "options": {"cwd": "${workspaceFolder}"},
        "problemMatcher": {
            # With one owner, each run replaces the problems that the last one left.
            "owner": "safegrad",
            "source": "safegrad",
            "severity": severity,
            # A file outside the folder is printed with its absolute path.
            "fileLocation": ["autoDetect", "${workspaceFolder}"],
            "pattern": {"regexp": FINDING, "file": 1, "line": 2, "column": 3, "code": 4, "message": 5},
        },
    }


TASKS = (
    _task("check the project", ["check", "."], "error"),
    _task("preview the fix for this file", ["fix", "--diff", "${file}"], "error"),
    # `fix` also lists the faults that it has just repaired, which must not stay marked as errors.
    _task("fix and verify this file", ["fix", "${file}"], "info"),
)


def init(folder: Path) -> list[Path]:
    """Adds each task whose label the file lacks, and returns the files changed."""
    if not folder.is_dir():
        raise InputError(f"{shown(folder)}: no such folder")
    path = folder / ".vscode" / "tasks.json"
    text = _read(path)
    settings = _parse(path, text)

    labels = [task.get("label") for task in settings.get("tasks", []) if isinstance(task, dict)]
    missing = [task for task in TASKS if task["label"] not in labels]
    if not missing:
        return []

    if "version" not in settings:
        text = jsonc.add_member(text, "version", VERSION)
    if "tasks" not in settings:
        text = jsonc.add_member(text, "tasks", [])
    _write(path, jsonc.extend_array(text, "tasks", missing))
    return [path]


def _read(path: Path) -> str:
    try:
        return path.read_bytes().decode()
    except FileNotFoundError:
        return ""
    except OSError as error:
        raise InputError(f"{shown(path)}: cannot be read: {error.strerror}") from None
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise _refusal(path, line, "not UTF-8") from None


def _parse(path: Path, text: str) -> dict[str, Any]:
    try:
        settings = jsonc.loads(text)
    except json.JSONDecodeError as error:
        raise _refusal(path, error.lineno, f"not valid JSON: {error.msg}") from None
    if not isinstance(settings, dict):
        raise _refusal(path, jsonc.line_of(text), "the top value is not an object")
    if not isinstance(settings.get("tasks", []), list):
        raise _refusal(path, jsonc.line_of(text, "tasks"), '"tasks" is not an array')
    if settings.get("version", VERSION) != VERSION:
        line = jsonc.line_of(text, "version")
        raise _refusal(path, line, f'the tasks need "version": "{VERSION}"')
    return settings


def _refusal(path: Path, line: int, reason: str) -> InputError:
    return InputError(f"{shown(path)}:{line}: {reason}; nothing was written")


def _write(path: Path, text: str) -> None:
    if path.exists() and is_read_only(path):
        raise InputError(f"{shown(path)} is read-only, so nothing was written")
    try:
        path.parent.mkdir(exist_ok=True)
        # The replacement takes its mode from the file that it replaces.
        path.touch()
        # A link stays a link.
        replace_files({path.resolve(): text.encode()})
    except OSError as error:
        raise InputError(f"{shown(path)}: cannot be written: {error.strerror}") from None
