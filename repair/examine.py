"""Chooses the programs to run, and examines each of them."""

import os
from collections.abc import Sequence
from pathlib import Path

from ..analysis.entry_points import training_scripts
from ..faults import registry
from ..source.text import Sources, shown
from ..verification import examination
from ..verification.examination import Examination
from ..verification.oracles.oracle import Oracle
from ..verification.running.environment import interpreter
from ..verification.running.runner import Runner
from ..verification.running.runs import Horizon, Program
from .settings import Progress, Settings

# An observed run takes some time to end, and has to do so before it is killed.
SHARE_OF_TIMEOUT = 1 / 3


def programs(paths: Sequence[Path], sources: Sources, settings: Settings) -> list[Program]:
    """A command runs in the current folder. A script runs in the folder that was given, or beside the file that was."""
    if settings.run:
        return [Program(settings.run, settings.origins.get("run", Path.cwd()))]
    folders = [path.resolve() if path.is_dir() else path.resolve().parent for path in paths]
    found = []
    for script in training_scripts(sources):
        folder = next(folder for folder in folders if script.is_relative_to(folder))
        name = os.path.relpath(script, folder)
        found.append(Program(("python", os.path.join(".", name) if name.startswith("-") else name), folder))
    return found


def start_runner(on_disk: Sources, settings: Settings) -> Runner:
    python = interpreter(settings.python, settings.run, settings.origins.get("run", Path.cwd()))
    return Runner(on_disk, python, settings.device, horizon(settings), settings.timeout)


def horizon(settings: Settings) -> Horizon:
    """A number of steps that the user gives is obeyed exactly, unless they give seconds too."""
    if "seconds" in settings.origins:
        return Horizon(settings.steps, settings.seconds)
    if "steps" in settings.origins:
        return Horizon(settings.steps)
    return Horizon(settings.steps, min(settings.seconds, SHARE_OF_TIMEOUT * settings.timeout))


def announced(program: Program, progress: Progress) -> Program:
    progress(f"running `{program}`" + ("" if program.folder == Path.cwd() else f" in {shown(program.folder)}"))
    return program


def examine(runner: Runner, program: Program, sources: Sources, reach: int = 0) -> Examination:
    return examination.examine(runner, program, sources, _oracles, reach)


def _oracles() -> list[Oracle]:
    return [module.ORACLE for module in registry.modules("oracle")]
