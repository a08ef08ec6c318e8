"""Examines each of the programs to run."""

from pathlib import Path

from ..analysis.findings import Finding
from ..faults import registry
from ..faults.diagnosis import findings
from ..source.text import Sources, shown
from ..verification import examination
from ..verification.examination import Examination
from ..verification.judge import Judge
from ..verification.oracles.oracle import Oracle
from ..verification.running.environment import interpreter
from ..verification.running.runner import Runner
from ..verification.running.runs import Horizon, Program
from . import log
from .entry_points import command_folder
from .settings import Progress, Settings

# An observed run takes some time to end, and has to do so before it is killed.
SHARE_OF_TIMEOUT = 1 / 3


def start_runner(on_disk: Sources, settings: Settings) -> Runner:
    python = interpreter(settings.python, settings.run, command_folder(settings))
    return Runner(on_disk, python, settings.device, horizon(settings), settings.timeout)


def horizon(settings: Settings) -> Horizon:
    """A number of steps that the user gives is obeyed exactly, unless they give seconds too."""
    if "seconds" in settings.origins:
        return Horizon(settings.steps, settings.seconds)
    if "steps" in settings.origins:
        return Horizon(settings.steps)
    return Horizon(settings.steps, min(settings.seconds, SHARE_OF_TIMEOUT * settings.timeout))


def examined_judges(
    runner: Runner, to_run: list[Program], sources: Sources, settings: Settings, progress: Progress
) -> list[Judge]:
    """Examines each program in turn."""
    runner.wait_until_ready()
    judges = []
    for program in to_run:
        where = "" if program.folder == Path.cwd() else f" in {shown(program.folder)}"
        progress(f"running `{program}`{where}")
        judges.append(Judge(examine(runner, program, sources), settings.chosen))
    return judges


def examine(runner: Runner, program: Program, sources: Sources, reach: int = 0) -> Examination:
    examined = examination.examine(runner, program, sources, _oracles, reach)
    log.readings(examined.references)
    return examined


def findings_of(examined: Examination) -> list[Finding]:
    """In the unpatched program, whether or not the user wants to hear of them."""
    return findings(examined.sources, examined.aided, examined.plain)


def _oracles() -> list[Oracle]:
    return [module.ORACLE for module in registry.modules("oracle")]
