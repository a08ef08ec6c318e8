"""Readers for the values of settings. Each returns the value to keep, or raises ValueError."""

import os
import shlex
from collections.abc import Callable
from typing import Any, get_args

from ..faults.registry import BY_CODE
from ..verification.readings.names import MEANINGS, is_reading

Reader = Callable[[Any], Any]

TOO_MANY_SECONDS = 1e9  # Comparing with a bound also refuses `inf` and `nan`.


def switch(value: Any) -> bool:
    _expect(isinstance(value, bool), "true or false")
    return value


def count(value: Any) -> int:
    # `isinstance` would take True for a number.
    _expect(type(value) is int and value > 0, "a whole number above 0")
    return value


def seconds(value: Any) -> float:
    _expect(_is_seconds(value) and value >= 0, "seconds, 0 or more")
    return value


def positive_seconds(value: Any) -> float:
    _expect(_is_seconds(value) and value > 0, "seconds, above 0")
    return value


def path(value: Any) -> str:
    _expect(isinstance(value, str | os.PathLike), "a path")
    return os.fspath(value)


def texts(value: Any) -> tuple[str, ...]:
    is_list = isinstance(value, list | tuple)
    _expect(is_list and all(isinstance(item, str) for item in value), "a list of strings")
    return tuple(value)


def command(value: Any) -> tuple[str, ...]:
    return tuple(shlex.split(value)) if isinstance(value, str) else texts(value)


def codes(value: Any) -> tuple[str, ...]:
    prefixes = tuple(code.strip().upper() for code in texts(value))
    for prefix in prefixes:
        begins_a_code = prefix != "" and any(code.startswith(prefix) for code in BY_CODE)
        if prefix != "ALL" and not begins_a_code:
            raise ValueError(f"there is no rule {prefix}")
    return prefixes


def reading(value: Any) -> str:
    _expect(isinstance(value, str) and is_reading(value), f"one of {', '.join(MEANINGS)}")
    return value


def one_of(literal: Any) -> Reader:
    choices = get_args(literal)

    def read(value: Any) -> Any:
        _expect(value in choices, f"one of {', '.join(choices)}")
        return value

    return read


def _is_seconds(value: Any) -> bool:
    return type(value) in (int, float) and value < TOO_MANY_SECONDS


def _expect(is_valid: bool, expected: str) -> None:
    if not is_valid:
        raise ValueError(f"expected {expected}")
