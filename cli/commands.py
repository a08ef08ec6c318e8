"""The commands, and their flags. Each setting that a command takes becomes a flag of it."""

import inspect
import sys
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from enum import StrEnum
from importlib import import_module
from pathlib import Path
from typing import Annotated, Any, TypeVar, cast

import typer
from typer import Argument, Option

from ..faults.registry import BY_CODE
from ..repair import api
from ..repair.settings import DECLARATIONS, Flag, Options, Settings
from ..source.errors import InputError
from ..source.text import shown
from .explaining import explain
from .output import terminal, text
from .output.printing import finish
from .prompts import Prompts


class Editor(StrEnum):
    vscode = "vscode"
    pycharm = "pycharm"


class Format(StrEnum):
    full = "full"
    json = "json"


def _show_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        print(f"safegrad {version('safegrad')}")
        raise typer.Exit


# Typer must let an unreadable file pass: the report names it, and the others are still handled.
Paths = Annotated[list[Path], Argument(metavar="PATH", readable=False, help="Python files, notebooks or folders.")]
OldAndNew = Annotated[list[Path], Argument(metavar="OLD NEW", help="Two files or two folders.")]
Commands = Annotated[list[str], Argument(metavar="'A' ['B']", help="Each command as one string. No shell reads it.")]
Code = Annotated[str | None, Argument(metavar="[CODE]", help="Such as SG101.")]
Folder = Annotated[Path, Argument(help="The project's folder.")]
Project = Annotated[Path, Argument(metavar="[PATH]", help="The project's folder, or its script.")]

Against = Annotated[str | None, Option(metavar="GIT-REF", help="Take OLD from git; give one path.")]
Diff = Annotated[bool, Option("--diff", "--dry-run", help="Print a unified diff and write nothing.")]
From = Annotated[str | None, Option("--from", metavar="SAVED", help="Start from a step that `safegrad run` has saved.")]
Html = Annotated[Path | None, Option(metavar="FILE", readable=False, help="Also write the result as one page.")]
Without = Annotated[str | None, Option(metavar="compile|checkpoint|autocast|cuda", help="B is A without this.")]
Output = Annotated[Format, Option(metavar="full|json", help="How to write the result.")]
Interactive = Annotated[bool, Option("--interactive", help="Ask before each patch.")]
NoVerify = Annotated[bool, Option("--no-verify", help="Run nothing; use static findings only.")]
Stop = Annotated[bool, Option("--stop", help="End the training at the first silent fault.")]
Trace = Annotated[bool, Option("--trace", help="Follow every step, and not only the first ones. Slow.")]
SaveTo = Annotated[str | None, Option(metavar="FOLDER|off", help="Where a step that fails is saved (your cache).")]
Verbose = Annotated[bool, Option("--verbose", help="Show on stderr what is run and tried, and why.")]
Version = Annotated[bool, Option("--version", callback=_show_version, is_eager=True, help="Show the version.")]


Command = TypeVar("Command", bound=Callable[..., None])

# What Typer reads for a setting of each type. For any other type, it reads text.
FLAG_TYPES: dict[object, Any] = {bool: bool, int: int, float: float, tuple[str, ...]: list[str]}


def with_setting_flags(command: Command) -> Command:
    """Replaces `**flags`, in the signature that Typer reads, with the command's settings."""
    signature = inspect.signature(command)
    *parameters, _flags = signature.parameters.values()
    for name, declaration in DECLARATIONS.items():
        if declaration.flag and command.__name__ in declaration.flag.commands:
            parameters.append(_parameter(name, declaration.flag))
    cast(Any, command).__signature__ = signature.replace(parameters=parameters)
    return command


def options_from(flags: Mapping[str, Any], command_to_run: tuple[str, ...]) -> Options:
    """A flag that was not given is None, which leaves its setting to pyproject.toml."""
    options = {**flags, "run": command_to_run or None}
    for name, value in flags.items():
        if _flag_type(name) == list[str]:
            options[name] = _split_at_commas(value or []) or None
    return cast(Options, options)


def _parameter(name: str, flag: Flag) -> inspect.Parameter:
    option = typer.Option(metavar=flag.metavar, help=flag.help)
    annotation = Annotated[_flag_type(name) | None, option]
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)


def _flag_type(name: str) -> Any:
    return FLAG_TYPES.get(Settings.__annotations__[name], str)


def _split_at_commas(values: list[str]) -> list[str]:
    items = ",".join(values).split(",")
    return [item for item in items if item]


def root(version: Version = False) -> None:
    """Repairs PyTorch autograd faults, and verifies each fix by comparing gradients."""


@with_setting_flags
def fix(
    context: typer.Context,
    paths: Paths,
    diff: Diff = False,
    from_step: From = None,
    interactive: Interactive = False,
    no_verify: NoVerify = False,
    verbose: Verbose = False,
    **flags: Any,
) -> None:
    """Diagnose, patch, verify and write.

    Runs the command after `--`, else the `run` setting, else the scripts under PATH that train.
    """
    if interactive and not sys.stdin.isatty():
        raise InputError("--interactive needs a terminal")
    options = options_from(flags, context.obj)
    with _log_shown_if(verbose), terminal.progress(keeps_all=verbose) as progress:
        report = api.fix(
            paths,
            write=not diff,
            verify=not no_verify,
            from_step=from_step,
            progress=progress,
            reviewer=Prompts(reviews_patches=interactive) if interactive or terminal.is_attended() else None,
            **options,
        )
    finish(report, paths, options, diff)


@with_setting_flags
def check(context: typer.Context, paths: Paths, verbose: Verbose = False, **flags: Any) -> None:
    """Report the faults that source alone makes certain. Runs nothing and writes nothing."""
    if context.obj:
        raise InputError("check runs nothing, so it takes no command")
    options = options_from(flags, context.obj)
    with _log_shown_if(verbose):
        report = api.check(paths, **options)
    finish(report, paths, options)


@with_setting_flags
def verify(
    context: typer.Context,
    paths: OldAndNew,
    against: Against = None,
    from_step: From = None,
    output_format: Output = Format.full,
    verbose: Verbose = False,
    **flags: Any,
) -> None:
    """Judge anyone's patch by the gradients that it gives."""
    if len(paths) > 2:
        raise InputError("verify takes OLD and NEW; put a command after `--`")
    options = options_from(flags, context.obj)
    with _log_shown_if(verbose), terminal.progress(keeps_all=verbose) as progress:
        report = api.verify(*paths, against=against, from_step=from_step, progress=progress, **options)
    finish(report, paths, {**options, "output_format": output_format.value}, by_program=True)


def run(context: typer.Context, stop: Stop = False, trace: Trace = False, save_to: SaveTo = None) -> None:
    """Run your real training, given after `--`, and explain its crash and its silent faults."""
    from . import running

    running.run(context.obj, stop, trace, save_to)


@with_setting_flags
def map(
    context: typer.Context,
    path: Project = Path(),
    output_format: Output = Format.full,
    html: Html = None,
    verbose: Verbose = False,
    **flags: Any,
) -> None:
    """Show which weights learn, and the line that stops each of the others.

    Runs the command after `--` for 20 steps, and keeps it from your files and the network.
    """
    from .mapping.command import show_map

    with _log_shown_if(verbose):
        show_map(path, options_from(flags, context.obj), output_format is Format.json, html, verbose)


@with_setting_flags
def compare(
    context: typer.Context,
    commands: Commands,
    without: Without = None,
    output_format: Output = Format.full,
    html: Html = None,
    verbose: Verbose = False,
    **flags: Any,
) -> None:
    """Tell whether two configurations train the same, and where they part.

    Runs both for 50 steps, and keeps them from your files and the network.
    Exits 0 if they train the same, 1 if they differ, and 2 if it cannot tell.
    """
    from .comparing.command import show_comparison

    options = options_from(flags, context.obj)
    with _log_shown_if(verbose):
        show_comparison(commands, without, options, output_format is Format.json, html, verbose)


def rule(code: Code = None) -> None:
    """Explain a rule, or list them all."""
    if code is None:
        for known in BY_CODE.values():
            print(f"{known.code}  {known.name}")
    elif code.upper() in BY_CODE:
        print(text.rule_text(BY_CODE[code.upper()]))
        print(text.prelude_text(), end="")
    else:
        raise InputError(f"there is no rule {code}; `safegrad rule` lists them")


def init(editor: Editor, folder: Folder = Path()) -> None:
    """Add run configurations for an editor."""
    changed = import_module(f".editors.{editor.value}", __package__).init(folder)
    lines = [f"wrote {shown(path.resolve())}" for path in changed]
    terminal.show(lines or ["nothing to add"], sys.stdout)


COMMANDS = (fix, run, map, compare, check, verify, explain, rule, init)


def application(arguments: list[str]) -> typer.Typer:
    """Typer builds a validator for each flag of each command that it has, so it gets only the one that is named."""
    app = typer.Typer(
        add_completion=False,
        no_args_is_help=True,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
    )
    app.callback()(root)
    named = [command for command in COMMANDS if arguments[:1] == [command.__name__]]
    for command in named or COMMANDS:
        app.command()(command)
    return app


def _log_shown_if(verbose: bool) -> AbstractContextManager[None]:
    if not verbose:
        return nullcontext()
    # Imported late, so that a plain `check` does not pay for `logging`.
    from .output.verbose import log_shown

    return log_shown()
