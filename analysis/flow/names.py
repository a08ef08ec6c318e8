"""Variables and imports.

An imported module is never run: each of its names is worked out when it is first used.
"""

import ast
import builtins
from pathlib import Path

from ...source.text import SourceFile
from ..syntax import variable_name
from .machine import Machine
from .values import MISSING, UNKNOWN, Environment, External, Mode, Names, Value


def look_up(run: Machine, name: str) -> Value:
    scope = run.scope.outer.get(name, run.scope)
    while scope.parent and scope.names.get(name, MISSING) is MISSING:
        scope = scope.parent
    value = _in_scope(run, scope, name)
    if value is MISSING:
        if hasattr(builtins, name):
            return External(name)
        return UNKNOWN
    return value


def bind(run: Machine, name: str, value: Value, scope: Environment | None = None) -> None:
    scope = scope or run.scope.outer.get(name, run.scope)
    run.heap.bind(scope.names, name, value)
    if name in scope.exposed or name in scope.volatile:
        run.heap.escape(value)


def declare_outer(run: Machine, statement: ast.Global | ast.Nonlocal) -> None:
    scopes = run.scope.chain()
    module = scopes[-1]
    for name in statement.names:
        holder = module
        if isinstance(statement, ast.Nonlocal):
            holder = next((scope for scope in scopes[1:] if name in scope.names), module)
        run.scope.outer[name] = holder


def run_import(run: Machine, statement: ast.Import | ast.ImportFrom) -> None:
    for alias in statement.names:
        if alias.name != "*":
            bind(run, variable_name(alias), _imported(run, statement, alias))


def module_scope(run: Machine, file: SourceFile) -> Environment:
    if file.path not in run.modules:
        run.modules[file.path] = Environment(file, None, Names(), declared={})
    return run.modules[file.path]


def module_attribute(run: Machine, module: Value, name: str) -> Value:
    """A module of the project is a `Path`."""
    if isinstance(module, External):
        return External(f"{module.name}.{name}")
    if not isinstance(module, Path):
        return UNKNOWN
    file = run.project.file_of(module)
    if file:
        value = _in_scope(run, module_scope(run, file), name)
        if value is not MISSING:
            return value
    return _submodule(run, module, name)


def _in_scope(run: Machine, scope: Environment, name: str) -> Value:
    if name in scope.volatile:
        return UNKNOWN
    value = scope.names.get(name, MISSING)
    if value is not MISSING:
        return value
    if scope.declared is None:
        if "import *" in scope.file.text:
            return _from_stars(run, scope, name)
        return MISSING
    if name not in scope.declared:
        scope.declared[name] = MISSING  # Imports can be circular.
        scope.declared[name] = _load(run, scope, name)
    return scope.declared[name]


def _load(run: Machine, scope: Environment, name: str) -> Value:
    statement = run.project.declarations(scope.file).statements.get(name, MISSING)
    if statement is None:
        return UNKNOWN
    if not isinstance(statement, ast.stmt):
        return _from_stars(run, scope, name)

    # This happened at import, so no branch may undo it and no mode applies to it.
    before = run.heap.journal, run.mode, run.node
    run.heap.journal = []
    run.mode = Mode()
    try:
        with run.deeper(), run.inside(scope), run.muting():
            if isinstance(statement, ast.Import | ast.ImportFrom):
                alias = next(alias for alias in statement.names if variable_name(alias) == name)
                return _imported(run, statement, alias)
            run.execute([statement])
            return scope.names.pop(name, UNKNOWN)
    finally:
        run.heap.journal, run.mode, run.node = before


def _from_stars(run: Machine, scope: Environment, name: str) -> Value:
    for star in reversed(run.project.declarations(scope.file).stars):
        with run.deeper(), run.inside(scope):
            module = _module(run, star.module or "", star.level)
            file = run.project.file_of(module) if isinstance(module, Path) else None
            if not file:
                return UNKNOWN  # A module from outside the project may have any name.
            value = _in_scope(run, module_scope(run, file), name)
        if value is not MISSING:
            return value
    return MISSING


def _imported(run: Machine, statement: ast.Import | ast.ImportFrom, alias: ast.alias) -> Value:
    if isinstance(statement, ast.ImportFrom):
        module = _module(run, statement.module or "", statement.level)
        return module_attribute(run, module, alias.name)
    # `import a.b` binds `a`, but `import a.b as c` binds `a.b`.
    return _module(run, alias.name if alias.asname else variable_name(alias), level=0)


def _module(run: Machine, name: str, level: int) -> Value:
    importer = run.scope.file.path
    if level > len(importer.parents):
        return UNKNOWN
    parts = name.split(".") if name else []
    if level:
        module: Value = importer.parents[level - 1]
    else:
        module = run.project.top_level(parts.pop(0), importer, run.script)
        if module is None:
            return External(name)
    for part in parts:
        module = _submodule(run, module, part)
    return module


def _submodule(run: Machine, package: Value, name: str) -> Value:
    if isinstance(package, Path) and run.project.exists(package / name):
        return package / name
    return UNKNOWN
