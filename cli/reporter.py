"""Words incidents, for `safegrad run` in a process of its own, and for the other live modes in theirs."""

import json
import os
import sys
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from ..explain.incidents import explained
from ..probe.protocol import IS_CERTAIN, Incident
from ..repair.settings import Options, resolve
from ..source.discovery import load
from .output import incidents, terminal


@dataclass(frozen=True)
class Wording:
    lines: list[terminal.Line]
    is_certain: bool


def worded(incident: Incident, files: Iterable[str], root: Path, command: Sequence[str]) -> Wording:
    """`files` are the project's that the program has loaded."""
    # A module that fails as it is imported is no longer among them, and neither is a script that `runpy` ran.
    named = (file for file in _files_in(incident) if Path(file).is_relative_to(root) and "-packages" not in file)
    sources, _ = load([Path(file) for file in dict.fromkeys([*files, *named]) if os.path.isfile(file)])
    explanation = explained(incident, sources, resolve(root, Options()))
    if explanation is None:
        return Wording([], is_certain=False)
    lines = incidents.lines(explanation, command, os.path.relpath(root))
    return Wording(list(lines), is_certain=not explanation.is_possible)


def _files_in(incident: Incident) -> list[str]:
    stacks = [stack for fault in incident["faults"] for stack in fault["stacks"].values()]
    if incident["failure"]:
        stacks += [incident["failure"]["stack"], incident["compiled_stack"]]
    return [place[0] for stack in stacks for place in stack]


def main() -> int:
    request = json.load(sys.stdin)
    settings = request["settings"]
    is_certain = False
    for report in request["reports"]:
        wording = worded(report["incident"], report["files"], Path(settings["root"]), settings["command"])
        if wording.lines:
            # A progress bar may have left the cursor in the middle of a line.
            terminal.show(["", *wording.lines], sys.stderr)
        is_certain |= wording.is_certain
    return IS_CERTAIN if is_certain else 0


if __name__ == "__main__":
    try:
        sys.exit(main())
    except Exception as error:
        sys.exit(f"safegrad itself failed, and cannot word what it saw. {type(error).__name__}: {error}")
