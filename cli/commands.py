"""The commands."""

import sys
from enum import StrEnum
from importlib import import_module
from pathlib import Path
from typing import Annotated, Any

import typer

from ..faults.registry import BY_CODE
from ..repair import api
from ..repair.settings import Options
from ..source.errors import InputError
from ..source.text import shown
from .output import terminal, text
from .output.printing import finish
from .prompts import Prompts

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)


class Editor(StrEnum):
    vscode = "vscode"
    pycharm = "pycharm"


Paths = Annotated[list[Path], typer.Argument(metavar="PATH", help="Python files, notebooks or folders.")]
Python = Annotated[str | None, typer.Option(metavar="EXE", help="The interpreter that runs the project.")]
Device = Annotated[
    str | None, typer.Option(metavar="auto|cuda|cpu", help="auto, the default, uses CUDA if torch sees it.")
]
Steps = Annotated[int | None, typer.Option(metavar="N", help="Stop each run after exactly N optimizer steps.")]
Seconds = Annotated[
    float | None, typer.Option(metavar="S", help="Without --steps, a run trains for 50 steps and this long (30).")
]
Prefer = Annotated[str | None, typer.Option(metavar="NAME", help="The reading that you meant, as a report names it.")]
Timeout = Annotated[float | None, typer.Option(metavar="SECONDS", help="The longest that one run may take (600).")]
Select = Annotated[
    list[str] | None, typer.Option(metavar="CODES", help="Report only these rules; SG1 means all SG1xx.")
]
Ignore = Annotated[list[str] | None, typer.Option(metavar="CODES", help="Do not report these rules.")]
Exclude = Annotated[list[str] | None, typer.Option(metavar="PATTERNS", help="Leave out these files and folders.")]
ForceExclude = Annotated[bool | None, typer.Option(help="Apply the exclusions to the paths given here too.")]
Format = Annotated[str | None, typer.Option(metavar="full|concise|json|github|sarif", help="How to write the report.")]


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"safegrad {import_module('importlib.metadata').version('safegrad')}")
        raise typer.Exit


Version = Annotated[bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version.")]


@app.callback()
def root(version: Version = False) -> None:
    """Repairs PyTorch autograd faults, and verifies each fix by comparing gradients."""


@app.command()
def fix(
    context: typer.Context,
    paths: Paths,
    diff: Annotated[bool, typer.Option("--diff", "--dry-run", help="Print a unified diff and write nothing.")] = False,
    interactive: Annotated[bool, typer.Option("--interactive", help="Ask before each patch.")] = False,
    no_verify: Annotated[bool, typer.Option("--no-verify", help="Run nothing; use static findings only.")] = False,
    unsafe_fixes: Annotated[bool | None, typer.Option(help="Also write unverified patches.")] = None,
    prefer: Prefer = None,
    python: Python = None,
    device: Device = None,
    steps: Steps = None,
    seconds: Seconds = None,
    timeout: Timeout = None,
    select: Select = None,
    ignore: Ignore = None,
    exclude: Exclude = None,
    force_exclude: ForceExclude = None,
    output_format: Format = None,
) -> None:
    """Diagnose, patch, verify and write.

    Runs the command after `--`, else the `run` setting, else the scripts under PATH that train.
    """
    if interactive and not sys.stdin.isatty():
        raise InputError("--interactive needs a terminal")
    options, reviewer = _options(context), Prompts() if interactive else None
    report = api.fix(paths, write=not diff, verify=not no_verify, progress=_progress, reviewer=reviewer, **options)
    finish(report, paths, options, diff)


@app.command()
def check(
    context: typer.Context,
    paths: Paths,
    select: Select = None,
    ignore: Ignore = None,
    exclude: Exclude = None,
    force_exclude: ForceExclude = None,
    output_format: Format = None,
) -> None:
    """Report the faults that source alone makes certain. Runs nothing and writes nothing."""
    if context.obj:
        raise InputError("check runs nothing, so it takes no command")
    finish(api.check(paths, **_options(context)), paths, _options(context))


@app.command()
def verify(
    context: typer.Context,
    paths: Annotated[list[Path], typer.Argument(metavar="OLD NEW", help="Two files or two folders.")],
    against: Annotated[str | None, typer.Option(metavar="GIT-REF", help="Take OLD from git; give one path.")] = None,
    prefer: Prefer = None,
    python: Python = None,
    device: Device = None,
    steps: Steps = None,
    seconds: Seconds = None,
    timeout: Timeout = None,
    exclude: Exclude = None,
) -> None:
    """Judge anyone's patch by the gradients that it gives."""
    if len(paths) > 2:
        raise InputError("verify takes OLD and NEW; put a command after `--`")
    report = api.verify(*paths, against=against, progress=_progress, **_options(context))
    finish(report, paths, Options(output_format="full"))


@app.command()
def rule(code: Annotated[str | None, typer.Argument(metavar="[CODE]", help="Such as SG101.")] = None) -> None:
    """Explain a rule, or list them all."""
    if code is None:
        print("\n".join(f"{known.code}  {known.name}" for known in BY_CODE.values()))
    elif code.upper() in BY_CODE:
        print(text.rule_text(BY_CODE[code.upper()]), text.prelude_text(), sep="\n", end="")
    else:
        raise InputError(f"there is no rule {code}; `safegrad rule` lists them")


@app.command()
def init(editor: Editor, folder: Annotated[Path, typer.Argument(help="The project's folder.")] = Path()) -> None:
    """Add run configurations for an editor."""
    changed = import_module(f".editors.{editor.value}", __package__).init(folder)
    terminal.show([f"wrote {shown(path.resolve())}" for path in changed] or ["nothing to add"], sys.stdout)


def _options(context: typer.Context) -> Options:
    """The flags that are settings too."""
    options: Any = {name: value for name, value in context.params.items() if name in Options.__annotations__}
    for name in options.keys() & {"select", "ignore", "exclude"}:
        options[name] = [item for given in options[name] or () for item in given.split(",") if item] or None
    return options | {"run": context.obj or None}


def _progress(message: str) -> None:
    terminal.show([message], sys.stderr)
