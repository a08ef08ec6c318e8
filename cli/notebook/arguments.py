"""Reads the flags on the line of `%%safegrad`. They are those of `safegrad fix` that make sense for a cell."""

import argparse
import shlex
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NoReturn, cast

from ...repair.settings import DECLARATIONS, Options, Settings, resolve
from ...source.errors import InputError


def _codes(text: str) -> list[str]:
    return [code for code in text.split(",") if code]


SWITCH: dict[str, Any] = {"action": "store_true", "default": None}
READING: dict[str, dict[str, Any]] = {
    "steps": {"type": int},
    "seconds": {"type": float},
    "until_failure": SWITCH,
    "timeout": {"type": float},
    "allow_network": SWITCH,
    "allow_unconfined": SWITCH,
    "prefer": {},
    "select": {"type": _codes, "action": "extend"},
    "ignore": {"type": _codes, "action": "extend"},
    "unsafe_fixes": {**SWITCH, "help": "Also offer unverified patches."},
}


@dataclass(frozen=True)
class Arguments:
    settings: Settings
    is_verbose: bool
    wants_help: bool


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message}; `%%safegrad --help` lists the flags")


def read_arguments(line: str) -> Arguments:
    try:
        words = shlex.split(line, comments=True)
    except ValueError as error:
        raise InputError(f"the flags cannot be read: {error}") from None
    given = vars(_parser().parse_args(words))
    is_verbose = given.pop("verbose")
    wants_help = given.pop("help")
    settings = resolve(Path.cwd(), cast(Options, given))
    # The project's command has no part in a cell.
    return Arguments(replace(settings, run=()), is_verbose, wants_help)


def help_lines() -> list[str]:
    return _parser().format_help().splitlines()


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(usage="%%%%safegrad [FLAGS]", add_help=False, allow_abbrev=False)
    for name, reading in READING.items():
        flag = DECLARATIONS[name].flag
        assert flag
        shown = {"help": flag.help, "metavar": flag.metavar} if flag.metavar else {"help": flag.help}
        parser.add_argument(f"--{name.replace('_', '-')}", **{**shown, **reading})
    parser.add_argument("--verbose", action="store_true", help="Show what is run and tried, and why.")
    parser.add_argument("--help", action="store_true", help="Show this, and run nothing.")
    return parser
