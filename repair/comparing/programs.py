"""Turns the commands that the user gives into two programs, each with its runner."""

import contextlib
import re
import shlex
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from ...probe.comparing.format import Feature
from ...source.errors import InputError
from ...source.text import Sources
from ...verification.running.environment import interpreter
from ...verification.running.experiments import Experiment
from ...verification.running.runner import Runner
from ...verification.running.runs import Horizon, Program, Setup
from ..programs.examine import start_runner
from ..settings import Device, Settings

Command = tuple[str, ...]
Experiments = tuple[Experiment, Experiment]
ASSIGNMENT = re.compile(r"[A-Za-z_]\w*=")
SHELL_OPERATORS = {"&&", "||", "|", ";", "&", "<", ">", ">>", "2>", "2>&1"}


def words_of(command: str | Sequence[str]) -> Command:
    try:
        words = tuple(shlex.split(command) if isinstance(command, str) else command)
    except ValueError as error:
        raise InputError(f"a command cannot be read: {str(error).lower()}") from None
    if not words:
        raise InputError("a command is empty")
    if ASSIGNMENT.match(words[0]):
        variable = words[0].partition("=")[0]
        raise InputError(f"no shell reads a command; to set {variable}, begin it with `env {variable}=...`")
    if operators := [word for word in words if word in SHELL_OPERATORS]:
        raise InputError(f"no shell reads a command, so `{operators[0]}` means nothing there; use `sh -c '...'`")
    return words


@contextlib.contextmanager
def experiments_for(
    commands: tuple[Command, Command], without: Feature | None, sources: Sources, settings: Settings
) -> Iterator[Experiments]:
    folder = Path.cwd()
    programs = (
        Program(commands[0], folder),
        Program(commands[1], folder, without=frozenset([without] if without else [])),
    )
    devices: tuple[Device, Device] = settings.device, "cpu" if without == "cuda" else settings.device
    horizon = Horizon(settings.steps)
    runners: dict[tuple[str, str], Runner] = {}
    experiments = []
    with contextlib.ExitStack() as stack:
        for program, device in zip(programs, devices, strict=True):
            python = _interpreter_for(program, settings)
            if (python, device) not in runners:
                own = replace(settings, python=python, device=device, until_failure=False)
                runners[python, device] = stack.enter_context(start_runner(sources, own))
                runners[python, device].is_by_value = True
            experiments.append(Experiment(runners[python, device], program, sources, Setup(horizon)))
        for runner in runners.values():
            runner.wait_until_ready()
        yield experiments[0], experiments[1]


def _interpreter_for(program: Program, settings: Settings) -> str:
    """A command that names its interpreter keeps it, for that may be what is compared."""
    is_general = program.command[0] in ("python", "python3") or not re.search("/|^python", program.command[0])
    return interpreter(settings.python if is_general else None, program.command, program.folder)


def on_some_device(experiment: Experiment) -> Experiment:
    """On the CPU in place of CUDA, if it needs a GPU and has none."""
    if experiment.run.lacks_cuda:
        return replace(experiment, program=replace(experiment.program, cuda_on_cpu=True))
    return experiment
