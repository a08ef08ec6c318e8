"""Makes Typer flags of the settings, and reads them back as options of the API."""

import inspect
from collections.abc import Callable, Mapping
from typing import Annotated, Any, TypeVar, cast

import typer

from ..repair.settings import DECLARATIONS, Flag, Options, Settings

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
