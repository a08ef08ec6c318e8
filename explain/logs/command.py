"""Works out the command that wrote a log."""

import re
import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import takewhile
from pathlib import Path

from ...analysis.entry_points import is_test, training_scripts
from ...source.text import Sources
from .placing import Placed, place_all
from .reading import Log

SHELL_SYNTAX = re.compile(r"\d?[<>|&;]")
LEAST_RANKS = 2


@dataclass(frozen=True)
class Command:
    words: tuple[str, ...]  # empty for a notebook
    notebook: str = ""
    is_whole: bool = False  # whether the log shows it, with its arguments
    doubt: str = ""


def command_of(log: Log, placed: Sequence[Placed], files: Sources, reach: Sources, root: Path) -> Command:
    """`placed` are the frames of the exception that is explained."""
    # A process that was spawned starts in a function, and it is its parent's traceback that has the script.
    stacks = [placed, *(place_all(raised.frames, files, root) for raised in log.exceptions[-3:])]
    outermost = [stack[0] for stack in stacks if stack]
    starts = [each for each in outermost if _is_start(each)]
    if starts:
        return _starting(starts[0].file.path, log, root, doubt="")

    if logged := _logged(log):
        return Command(logged, is_whole=True)
    scripts = training_scripts(reach) or training_scripts(_parsing(files, reach))
    if len(scripts) == 1:
        return _starting(scripts[0], log, root, "the log names no script, so this one is a guess")
    return Command(("python", "SCRIPT"), doubt="the log names no script of the project, so put yours for SCRIPT")


def _parsing(files: Sources, reach: Sources) -> Sources:
    """The files in reach, and those that may import them, since the training script may be one of the latter."""
    stems = {path.stem for path in reach}
    importing = [file for file in files.values() if any(stem in file.text for stem in stems)]
    return {**reach, **{file.path: file for file in importing[:100] if file.parses()}}


def _is_start(placed: Placed) -> bool:
    path = placed.file.path
    return placed.frame.function == "<module>" or path.suffix == ".ipynb" or is_test(path)


def _logged(log: Log) -> tuple[str, ...]:
    try:
        words = shlex.split(log.command)
    except ValueError:
        return ()
    own = tuple(takewhile(lambda word: not SHELL_SYNTAX.match(word), words))
    return own if any(word == "-m" or word.endswith(".py") for word in own) else ()


def _starting(script: Path, log: Log, root: Path, doubt: str) -> Command:
    relative = script.relative_to(root) if script.is_relative_to(root) else script
    name = f"./{relative}" if str(relative).startswith("-") else str(relative)
    if script.suffix == ".ipynb":
        return Command((), notebook=name, is_whole=True)

    logged = _logged(log)
    if any(Path(word).name == script.name for word in logged):
        words = [name if Path(word).name == script.name else word for word in logged]
        return Command(tuple(words), is_whole=True)

    frames = [frame for raised in log.exceptions for frame in raised.frames]
    is_run_as_script = any(frame.function == "<module>" and frame.path.endswith(script.name) for frame in frames)
    if is_test(script) and not is_run_as_script:
        return Command(("python", "-m", "pytest", name), is_whole=True)
    if any(raised.name.endswith("ChildFailedError") for raised in log.exceptions):
        ranks = max(len(log.ranks), LEAST_RANKS)
        return Command(("torchrun", f"--nproc_per_node={ranks}", name), doubt="the number of processes is a guess")
    if any(frame.function == "_run_module_as_main" for frame in frames) and len(relative.parts) > 1:
        module = ".".join(relative.with_suffix("").parts)
        return Command(("python", "-m", module.removesuffix(".__main__")), doubt=doubt)
    return Command(("python", name), doubt=doubt)
