"""Chooses the programs to run."""

import os
from collections.abc import Sequence
from pathlib import Path

from ..analysis.entry_points import training_scripts
from ..source.text import Sources
from ..verification.running.runs import Program
from .settings import Settings


def programs(paths: Sequence[Path], sources: Sources, settings: Settings) -> list[Program]:
    """A script runs in the folder that was given, or beside the file that was."""
    if settings.run:
        return [Program(settings.run, command_folder(settings))]
    folders = [path.resolve() if path.is_dir() else path.resolve().parent for path in paths]
    found = []
    for script in training_scripts(sources):
        folder = next(folder for folder in folders if script.is_relative_to(folder))
        name = os.path.relpath(script, folder)
        if name.startswith("-"):
            # Python would read it as a flag.
            name = os.path.join(".", name)
        found.append(Program(("python", name), folder))
    return found


def command_folder(settings: Settings) -> Path:
    return settings.origins.get("run", Path.cwd())
