"""What the user can set: by argument or flag, else in `[tool.safegrad]`, else by default.

`Settings` declares each setting once. Its key, its validation and its flag follow from that.
"""

import os
import tomllib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, TypedDict, TypeVar

from ..source.errors import InputError
from ..source.text import shown
from . import validators
from .validators import Reader

if TYPE_CHECKING:
    from ..verification.running.saved_step import SavedStep

Device = Literal["auto", "cuda", "cpu"]
Preference = Literal["snapshot", "cut", "replay"]
OutputFormat = Literal["full", "concise", "json", "github", "sarif"]
Progress = Callable[[str], None]
Readers = Mapping[str, Reader]
Value = TypeVar("Value")

RUNNING_COMMANDS = ("fix", "verify")
ISOLATING_COMMANDS = (*RUNNING_COMMANDS, "map", "compare")
FINDING_COMMANDS = ("fix", "check")
ALL_COMMANDS = ("fix", "verify", "check", "map", "compare")


class Flag(NamedTuple):
    commands: tuple[str, ...]  # those that take it
    metavar: str | None  # None for a switch
    help: str


class Declaration(NamedTuple):
    read: Reader  # for a value in pyproject.toml
    read_given: Reader  # for a flag or an argument
    flag: Flag | None


def _setting(default: Value, read: Reader, flag: Flag | None, read_given: Reader | None = None) -> Value:
    declaration = Declaration(read, read_given or read, flag)
    return field(default=default, metadata={"declaration": declaration})


@dataclass(frozen=True)
class Settings:
    # Without a command, the scripts that train are run. It has no flag, because it follows `--`.
    run: tuple[str, ...] = _setting((), validators.command, flag=None)
    python: str | None = _setting(
        None,
        validators.path,
        Flag(ISOLATING_COMMANDS, "EXE", "The interpreter that runs the project."),
    )
    device: Device = _setting(
        "auto",
        validators.one_of(Device),
        Flag(ISOLATING_COMMANDS, "auto|cuda|cpu", "auto, the default, uses CUDA if torch sees it."),
    )
    steps: int = _setting(
        50,
        validators.count,
        Flag(ISOLATING_COMMANDS, "N", "Stop each run after exactly N optimizer steps."),
    )
    seconds: float = _setting(
        30.0,
        validators.seconds,
        Flag(RUNNING_COMMANDS, "S", "Without --steps, a run trains for 50 steps and this long (30)."),
    )
    until_failure: bool = _setting(
        False,
        validators.switch,
        Flag(RUNNING_COMMANDS, None, "Run until the program crashes, at whatever step."),
    )
    timeout: float = _setting(
        600.0,
        validators.positive_seconds,
        Flag(ISOLATING_COMMANDS, "SECONDS", "The longest that one run may take (600)."),
    )
    allow_network: bool = _setting(
        False,
        validators.switch,
        Flag(ISOLATING_COMMANDS, None, "Let each run use the network, and so repeat the program's uploads."),
    )
    allow_unconfined: bool = _setting(
        False,
        validators.switch,
        Flag(ISOLATING_COMMANDS, None, "Let a run start any program, though this system cannot confine it."),
    )
    unsafe_fixes: bool = _setting(
        False,
        validators.switch,
        Flag(("fix",), None, "Also write unverified patches."),
    )
    # Whose patch to look for first, among readings that train alike.
    prefer: str | None = _setting(
        None,
        validators.one_of(Preference),
        Flag(RUNNING_COMMANDS, "NAME", "What you meant, by the name that a report gives."),
        read_given=validators.reading,
    )
    # Codes or their beginnings. None at all means the default rules.
    select: tuple[str, ...] = _setting(
        (),
        validators.codes,
        Flag(FINDING_COMMANDS, "CODES", "Report only these rules; SG1 means all SG1xx."),
    )
    ignore: tuple[str, ...] = _setting(
        (),
        validators.codes,
        Flag(FINDING_COMMANDS, "CODES", "Do not report these rules."),
    )
    exclude: tuple[str, ...] = _setting(
        (),
        validators.texts,
        Flag(ALL_COMMANDS, "PATTERNS", "Leave out these files and folders."),
    )
    force_exclude: bool = _setting(
        False,
        validators.switch,
        Flag(FINDING_COMMANDS, None, "Apply the exclusions to the paths given here too."),
    )
    output_format: OutputFormat = _setting(
        "full",
        validators.one_of(OutputFormat),
        Flag(FINDING_COMMANDS, "full|concise|json|github|sarif", "How to write the report."),
    )

    # `prefer` as a flag or an argument, which also says that this reading was meant.
    chosen: str | None = None
    # `--from`, which is for one command and has no place in pyproject.toml.
    start: "SavedStep | None" = None
    # For each setting that the user gave, what its paths are relative to:
    # the current folder for a flag, and its own folder for pyproject.toml.
    origins: Mapping[str, Path] = field(default_factory=dict)

    @property
    def exclusion(self) -> tuple[Path, Sequence[str]]:
        return self.origins.get("exclude", Path.cwd()), self.exclude


class Options(TypedDict, total=False):
    """The settings as keyword arguments, for type checkers. None leaves one unset."""

    run: str | Sequence[str] | None
    python: str | os.PathLike[str] | None
    device: Device | None
    steps: int | None
    seconds: float | None
    until_failure: bool | None
    timeout: float | None
    allow_network: bool | None
    allow_unconfined: bool | None
    unsafe_fixes: bool | None
    prefer: str | None
    select: Sequence[str] | None
    ignore: Sequence[str] | None
    exclude: Sequence[str] | None
    force_exclude: bool | None
    output_format: OutputFormat | None


def _key(name: str) -> str:
    return name.replace("_", "-")


DECLARATIONS: Mapping[str, Declaration] = {
    each.name: each.metadata["declaration"] for each in fields(Settings) if each.metadata
}
READERS: Readers = {_key(name): declared.read for name, declared in DECLARATIONS.items()}
GIVEN_READERS: Readers = {_key(name): declared.read_given for name, declared in DECLARATIONS.items()}


def resolve(path: Path, options: Options) -> Settings:
    """The options, over the settings of the project that has the path."""
    from_file = _from_nearest_table(path)
    given = {_key(name): value for name, value in options.items() if value is not None}
    settings = _updated(from_file, given, Path.cwd(), "", GIVEN_READERS)

    # As in ruff, --select starts afresh, and --ignore alone adds to what the file ignores.
    ignored = () if "select" in given else from_file.ignore
    if "ignore" in given:
        ignored += settings.ignore
    return replace(settings, ignore=ignored, chosen=options.get("prefer"))


def _from_nearest_table(path: Path) -> Settings:
    """Reads the nearest pyproject.toml, at or above the path, that has the table."""
    real = Path(os.path.realpath(path))
    for folder in (real, *real.parents):
        file = folder / "pyproject.toml"
        table = _table(file)
        if table is not None:
            return _updated(Settings(), table, folder, f"{shown(file)}: [tool.safegrad] ", READERS)
    return Settings()


def _table(path: Path) -> dict[str, Any] | None:
    if not os.path.isfile(path):
        return None
    try:
        # Editors on Windows may write a byte order mark, which tomllib refuses.
        tools = tomllib.loads(path.read_text(encoding="utf-8-sig")).get("tool", {})
    except (OSError, ValueError) as error:
        raise InputError(f"{shown(path)}: cannot be read: {error}") from None
    table = tools.get("safegrad") if isinstance(tools, dict) else None
    if not isinstance(table, dict | None):
        raise InputError(f"{shown(path)}: tool.safegrad must be a table")
    return table


def _updated(settings: Settings, values: Mapping[str, Any], folder: Path, where: str, readers: Readers) -> Settings:
    """`where` starts each error message."""
    changes = {}
    for key, value in values.items():
        if key not in readers:
            known = ", ".join(readers)
            raise InputError(f"{where}`{key}` is not a setting; the settings are {known}")
        try:
            changes[key.replace("-", "_")] = readers[key](value)
        except ValueError as error:
            raise InputError(f"{where}`{key}` cannot be {value!r}: {error}") from None

    # As in a shell, a name without a slash is a command and not a path.
    if "/" in changes.get("python", ""):
        changes["python"] = str(folder / os.path.expanduser(changes["python"]))
    origins = {**settings.origins, **dict.fromkeys(changes, folder)}
    return replace(settings, **changes, origins=origins)
