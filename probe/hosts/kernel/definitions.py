"""Gives the functions that earlier cells have defined the code of another version of those cells.

Running such a cell again would make new classes, and leave each model that exists with its old one.
"""

from __future__ import annotations

import ast
import gc
import linecache
import warnings
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from types import CodeType, FunctionType
from typing import Any

DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
IMPORTS = (ast.Import, ast.ImportFrom)

# By qualified name, and then by first line.
CodeTable = dict[str, dict[int, list[CodeType]]]


def live_functions(filenames: Collection[str]) -> dict[str, list[FunctionType]]:
    """The functions that still exist, methods and closures too, by the file name of their cell's code."""
    found = defaultdict(list)
    for thing in gc.get_objects():
        if type(thing) is FunctionType and thing.__code__.co_filename in filenames:
            found[thing.__code__.co_filename].append(thing)
    return dict(found)


def as_run(filename: str) -> ast.Module:
    """A cell as IPython has compiled it."""
    with warnings.catch_warnings():
        # Python has warned of its escapes already.
        warnings.simplefilter("ignore")
        return ast.parse("".join(linecache.getlines(filename)))


def swap_code(functions: Iterable[FunctionType], filename: str, version: CodeType) -> list[FunctionType]:
    """Returns the functions that have no sure counterpart in `version`, and so keep their code."""
    flags = ast.PyCF_ALLOW_TOP_LEVEL_AWAIT
    old = _table(compile(as_run(filename), filename, "exec", flags, dont_inherit=True))
    new = _table(version)
    left = []
    for function in functions:
        counterpart = _counterpart(function.__code__, old, new)
        if counterpart is None:
            left.append(function)
        else:
            function.__code__ = counterpart
    return left


def _counterpart(code: CodeType, old: CodeTable, new: CodeTable) -> CodeType | None:
    """The same function in the new version. Those with one name, such as lambdas, are paired by their order."""
    before = old[_name(code)]
    after = new[_name(code)]
    if len(before) != len(after) or len(before.get(code.co_firstlineno, ())) != 1:
        return None
    line = sorted(after)[sorted(before).index(code.co_firstlineno)]
    # Instrumented code has a lambda twice, and the one that reports comes last.
    counterpart = after[line][-1]
    return counterpart if counterpart.co_freevars == code.co_freevars else None


def _table(module: CodeType) -> CodeTable:
    table: CodeTable = defaultdict(dict)
    for code in nested_code(module):
        table[_name(code)].setdefault(code.co_firstlineno, []).append(code)
    return table


def _name(code: CodeType) -> str:
    return getattr(code, "co_qualname", code.co_name)


def nested_code(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from nested_code(constant)


def additions(filename: str, statements: list[Any]) -> list[ast.stmt]:
    """The imports and the definitions that the cell did not have. Nothing else of an earlier cell may run again."""
    old = list(ast.walk(as_run(filename)))
    imports = {ast.dump(node) for node in old if isinstance(node, IMPORTS)}
    names = {node.name for node in old if isinstance(node, DEFINITIONS)}
    added: list[ast.stmt] = []
    for statement in statements:
        is_new_import = isinstance(statement, IMPORTS) and ast.dump(statement) not in imports
        is_new_definition = isinstance(statement, DEFINITIONS) and statement.name not in names
        if is_new_import or is_new_definition:
            added.append(statement)
    return added
