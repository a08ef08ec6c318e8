"""Which file an import means, and what a file declares. Shared by all runs."""

import ast
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from ...source.text import SourceFile, Sources, module_path
from ..syntax import Function, called_by, dotted, lines_of, names_bound_by, walk_scope

SWITCH = "set_grad_enabled"


@dataclass
class Declarations:
    # The one statement that binds each top-level name. None where it takes a run to know the value.
    statements: dict[str, ast.stmt | None] = field(default_factory=dict)
    stars: list[ast.ImportFrom] = field(default_factory=list)


class ModuleIndex:
    def __init__(self, sources: Sources) -> None:
        self.sources = sources
        self.folders = {path.parent for path in sources}
        self.packages: dict[str, list[Path]] = {}
        for folder in self.folders:
            if self.is_package(folder) and not self.is_package(folder.parent):
                self.packages.setdefault(folder.name, []).append(folder)
        self._declarations: dict[Path, Declarations] = {}
        self._generators: dict[ast.AST, bool] = {}

    def switches_gradients_at_import(self, script: SourceFile) -> bool:
        """Imported modules are not run, so none that may do this can be allowed for."""
        return any(file is not script for file in self._imported_switches)

    @cached_property
    def _imported_switches(self) -> list[SourceFile]:
        files = self.sources.values()
        switches = []
        for file in files:
            # The text is searched first, which spares parsing most files.
            switches_at_top = SWITCH in file.text and any(map(_switches, file.tree.body))
            if switches_at_top and _may_be_imported(file.path, files):
                switches.append(file)
        return switches

    def is_package(self, folder: Path) -> bool:
        return folder / "__init__.py" in self.sources

    def file_of(self, module: Path) -> SourceFile | None:
        """A module is known by its path without a suffix. A namespace package has no file."""
        package = self.sources.get(module / "__init__.py")
        return package or self.sources.get(module.parent / f"{module.name}.py")

    def exists(self, module: Path) -> bool:
        return module in self.folders or self.file_of(module) is not None

    def top_level(self, name: str, importer: Path, script: Path) -> Path | None:
        """The module that `import NAME` finds. None if it is not the project's."""
        if name == "torch":
            return None
        candidates = []
        if not self.is_package(script.parent):
            candidates.append(script.parent / name)
        roots = (folder for folder in importer.parents if not self.is_package(folder))
        candidates.append(next(roots, importer.parent) / name)
        installed = self.packages.get(name, [])
        if len(installed) == 1:
            candidates += installed
        return next(filter(self.exists, candidates), None)

    def declarations(self, file: SourceFile) -> Declarations:
        if file.path not in self._declarations:
            self._declarations[file.path] = _declarations(file)
        return self._declarations[file.path]

    def is_generator(self, function: Function | ast.Lambda, file: SourceFile) -> bool:
        if function not in self._generators:
            self._generators[function] = _yields(function, file)
        return self._generators[function]


def _yields(function: Function | ast.Lambda, file: SourceFile) -> bool:
    if "yield" not in lines_of(function, file):
        return False
    return any(isinstance(node, ast.Yield | ast.YieldFrom) for node in walk_scope(function))


def _switches(statement: ast.stmt) -> bool:
    if isinstance(statement, ast.If | ast.Try) and not _is_main_guard(statement):
        return any(map(_switches, [*statement.body, *statement.orelse]))
    return called_by(statement) == SWITCH


def _may_be_imported(path: Path, files: Iterable[SourceFile]) -> bool:
    name = module_path(path).name
    statement = re.compile(rf"^[ \t]*(from|import) .*\b{re.escape(name)}\b", re.MULTILINE)
    return any(name in file.text and statement.search(file.text) for file in files)


def _is_main_guard(statement: ast.stmt) -> bool:
    match statement:
        case ast.If(test=ast.Compare(left=ast.Name(id="__name__"), ops=[ast.Eq()]), orelse=[]):
            return True
    return False


def _declarations(file: SourceFile) -> Declarations:
    found = Declarations()
    for statement in file.tree.body:
        if isinstance(statement, ast.ImportFrom) and statement.names[0].name == "*":
            found.stars.append(statement)
            continue
        if _is_main_guard(statement):
            continue
        for name in (*names_bound_by(statement), *_patched_by(statement)):
            earlier = found.statements.get(name)
            # `import torch.nn` after `import torch` binds the same module again.
            is_repeat = isinstance(statement, ast.Import) and isinstance(earlier, ast.Import)
            is_only = is_repeat or name not in found.statements
            found.statements[name] = statement if _stands_alone(statement) and is_only else None

    for name in _declared_global(file.text):
        found.statements[name] = None
    return found


def _declared_global(text: str) -> list[str]:
    if "global " not in text:
        return []
    names = []
    for listed in re.findall(r"\bglobal +([\w, ]+)", text):
        names += listed.replace(",", " ").split()
    return names


def _stands_alone(statement: ast.stmt) -> bool:
    """Whether it can be run by itself."""
    match statement:
        case ast.Assign(targets=[ast.Name()], value=value):
            return isinstance(value, ast.Constant) or bool(dotted(value))
    return isinstance(statement, ast.Import | ast.ImportFrom | Function | ast.ClassDef)


def _patched_by(statement: ast.stmt) -> Iterator[str]:
    """The `Net` of `Net.forward = other`."""
    for node in () if _stands_alone(statement) else walk_scope(statement):
        match node:
            case ast.Attribute(value=ast.Name(id=owner), ctx=ast.Store()):
                yield owner
