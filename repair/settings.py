"""What the user can set: by argument or flag, else in `[tool.safegrad]`, else by default."""

import os
import shlex
import tomllib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal, TypedDict, get_args

from ..faults.registry import BY_CODE
from ..source.errors import InputError
from ..source.text import shown
from ..verification.oracles.readings import MEANINGS, is_reading

Device = Literal["auto", "cuda", "cpu"]
Preference = Literal["snapshot", "cut", "replay"]
OutputFormat = Literal["full", "concise", "json", "github", "sarif"]
Progress = Callable[[str], None]
Readers = Mapping[str, Callable[[Any], Any]]


class Options(TypedDict, total=False):
    """Each is also a flag, and a key of `[tool.safegrad]`. None leaves it unset."""

    run: str | Sequence[str] | None
    python: str | os.PathLike[str] | None
    device: Device | None
    steps: int | None
    seconds: float | None
    timeout: float | None
    unsafe_fixes: bool | None
    prefer: str | None
    select: Sequence[str] | None
    ignore: Sequence[str] | None
    exclude: Sequence[str] | None
    force_exclude: bool | None
    output_format: OutputFormat | None


@dataclass(frozen=True)
class Settings:
    run: tuple[str, ...] = ()  # the command; without one, the scripts that train
    python: str | None = None
    device: Device = "auto"
    steps: int = 50
    seconds: float = 30.0  # of training, which a run gets besides its steps
    timeout: float = 600.0  # seconds, for each run
    unsafe_fixes: bool = False
    prefer: str | None = None  # the reference whose patch to write, where several are verified
    chosen: str | None = None  # `prefer` as a flag or an argument, which also says that this reading was meant
    select: tuple[str, ...] = ()  # codes or their beginnings; none means the default rules
    ignore: tuple[str, ...] = ()
    exclude: tuple[str, ...] = ()
    force_exclude: bool = False  # exclude even the paths that are given by name
    output_format: OutputFormat = "full"
    # What `run` and `exclude` are relative to: the current folder for a flag, the file's own for a setting.
    origins: Mapping[str, Path] = field(default_factory=dict)

    @property
    def exclusion(self) -> tuple[Path, Sequence[str]]:
        return self.origins.get("exclude", Path.cwd()), self.exclude


def resolve(path: Path, options: Options) -> Settings:
    """Reads the nearest pyproject.toml, at or above the path, that has the table."""
    settings = Settings()
    real = Path(os.path.realpath(path))
    for folder in (real, *real.parents):
        if (table := _table(folder / "pyproject.toml")) is not None:
            where = f"{shown(folder / 'pyproject.toml')}: [tool.safegrad] "
            settings = _updated(settings, table, folder, where, READERS)
            break
    given = {name.replace("_", "-"): value for name, value in options.items() if value is not None}
    flagged = _updated(settings, given, Path.cwd(), "", FLAG_READERS)
    # As in ruff, --select starts afresh, and --ignore alone adds to what the file ignores.
    ignored = (settings.ignore if "select" not in given else ()) + (flagged.ignore if "ignore" in given else ())
    return replace(flagged, ignore=ignored, chosen=options.get("prefer"))


def _table(path: Path) -> Any:
    if not os.path.isfile(path):
        return None
    try:
        tools = tomllib.loads(path.read_text(encoding="utf-8-sig")).get("tool", {})
    except (OSError, ValueError) as error:
        raise InputError(f"{shown(path)}: cannot be read: {error}") from None
    table = tools.get("safegrad") if isinstance(tools, dict) else None
    if not isinstance(table, dict | None):
        raise InputError(f"{shown(path)}: tool.safegrad must be a table")
    return table


def _updated(settings: Settings, values: Mapping[str, Any], folder: Path, where: str, readers: Readers) -> Settings:
    changes = {}
    for key, value in values.items():
        if key not in READERS:
            raise InputError(f"{where}`{key}` is not a setting; the settings are {', '.join(READERS)}")
        try:
            changes[key.replace("-", "_")] = readers[key](value)
        except ValueError as error:
            raise InputError(f"{where}`{key}` cannot be {value!r}: {error}") from None
    if "/" in changes.get("python", ""):
        changes["python"] = str(folder / os.path.expanduser(changes["python"]))
    return replace(settings, **changes, origins={**settings.origins, **dict.fromkeys(changes, folder)})


def _checked(is_valid: Callable[[Any], bool], expected: str) -> Callable[[Any], Any]:
    def read(value: Any) -> Any:
        if not is_valid(value):
            raise ValueError(f"expected {expected}")
        return value

    return read


def _one_of(choices: Any) -> Callable[[Any], Any]:
    return _checked(lambda value: value in get_args(choices), f"one of {', '.join(get_args(choices))}")


def _texts(value: Any) -> tuple[str, ...]:
    if not isinstance(value, list | tuple) or not all(isinstance(item, str) for item in value):
        raise ValueError("expected a list of strings")
    return tuple(value)


def _codes(value: Any) -> tuple[str, ...]:
    codes = tuple(code.strip().upper() for code in _texts(value))
    for code in codes:
        if code != "ALL" and not (code and any(known.startswith(code) for known in BY_CODE)):
            raise ValueError(f"there is no rule {code}")
    return codes


_switch = _checked(lambda value: isinstance(value, bool), "true or false")
_path = _checked(lambda value: isinstance(value, str | os.PathLike), "a path")
READERS: Readers = {
    "run": lambda value: tuple(shlex.split(value)) if isinstance(value, str) else _texts(value),
    "python": lambda value: os.fspath(_path(value)),
    "device": _one_of(Device),
    "steps": _checked(lambda value: type(value) is int and value > 0, "a whole number above 0"),
    "seconds": _checked(lambda value: type(value) in (int, float) and 0 <= value < 1e9, "seconds, 0 or more"),
    "timeout": _checked(lambda value: type(value) in (int, float) and 0 < value < 1e9, "seconds, above 0"),
    "unsafe-fixes": _switch,
    "prefer": _one_of(Preference),
    "select": _codes,
    "ignore": _codes,
    "exclude": _texts,
    "force-exclude": _switch,
    "output-format": _one_of(OutputFormat),
}
_reading = _checked(lambda value: isinstance(value, str) and is_reading(value), f"one of {', '.join(MEANINGS)}")
FLAG_READERS: Readers = {**READERS, "prefer": _reading}
