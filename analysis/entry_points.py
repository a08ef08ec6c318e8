"""Finds the scripts that train: entry points from which a backward pass can be reached."""

import ast
from collections.abc import Iterator
from pathlib import Path

from ..source.text import Sources
from .syntax import Function, called_name, last_name, statements_in, walk_scope

DIFFERENTIATING = {"backward", "manual_backward", "grad", "grad_and_value"}
DIFFERENTIATING |= {"vjp", "jvp", "jacrev", "jacfwd", "hessian"}
# A trainer from one of these runs the backward for its user.
TRAINER_PACKAGES = {"lightning", "pytorch_lightning", "transformers", "trl", "ignite", "fastai"}
TRAINER_METHODS = {"fit", "train", "run"}
NEVER_RUN = ("setup.py", "conftest.py", "__init__.py")


def training_scripts(sources: Sources) -> list[Path]:
    graph = _ImportGraph(sources)
    imported: set[Path] = set()
    for path in sources:
        imported |= set(graph.imports(path)) - {path}

    scripts = []
    for path in sources:
        tree = sources[path].tree
        is_library = path in imported and not any(map(_is_main_guard, tree.body))
        if _can_be_script(path, tree) and not is_library and graph.reaches_backward(path):
            scripts.append(path)
    return scripts


def _can_be_script(path: Path, tree: ast.Module) -> bool:
    if path.name in NEVER_RUN or path.name.startswith("test_") or path.stem.endswith("_test"):
        return False
    if any(isinstance(node, ast.ImportFrom) and node.level for node in tree.body):
        return False  # A relative import fails in a file that is run as a script.
    return any(isinstance(node, ast.Call) for node in walk_scope(tree))


def _is_main_guard(statement: ast.stmt) -> bool:
    return isinstance(statement, ast.If) and "__main__" in ast.unparse(statement.test)


class _ImportGraph:
    def __init__(self, sources: Sources) -> None:
        self.sources = sources
        self.by_name: dict[str, list[Path]] = {}
        for path in sources:
            self.by_name.setdefault(_module_path(path).name, []).append(path)

    def imports(self, path: Path) -> Iterator[Path]:
        """The project's files that a file may import."""
        for name in _imported_names(self.sources[path].tree):
            parts = tuple(name.split("."))
            for count in range(1, len(parts) + 1):
                yield from self._files_named(parts[:count], path.parent)

    def reaches_backward(self, script: Path) -> bool:
        trees = [self.sources[module].tree for module in self._loaded_by(script)]
        packages: set[str] = set()
        for tree in trees:
            packages.update(name.partition(".")[0] for name in _imported_names(tree))
        if packages & TRAINER_PACKAGES:
            return _may_call(trees, DIFFERENTIATING | TRAINER_METHODS)
        return "torch" in packages and _may_call(trees, DIFFERENTIATING)

    def _files_named(self, parts: tuple[str, ...], folder: Path) -> list[Path]:
        """Any folder may be on the search path. The importer's own comes first."""
        namesakes = self.by_name.get(parts[-1], ())
        found = [path for path in namesakes if _module_path(path).parts[-len(parts) :] == parts]
        siblings = [path for path in found if _module_path(path) == folder.joinpath(*parts)]
        return siblings or found

    def _loaded_by(self, script: Path) -> list[Path]:
        """The script, and then all that it may import, directly or not."""
        modules = [script]
        for module in modules:
            for imported in self.imports(module):
                if imported not in modules:
                    modules.append(imported)
        return modules


def _may_call(trees: list[ast.Module], goals: set[str]) -> bool:
    """Goes by names alone: a definition may run once any code that may run mentions its name."""
    definitions, aliases = _definitions_and_aliases(trees)
    pending: list[ast.AST] = []
    for tree in trees:
        pending += _run_on_import(tree, is_main=tree is trees[0])

    while pending:
        node = pending.pop()
        called = called_name(node)
        if aliases.get(called, called) in goals:
            return True
        name = last_name(node)
        for definition in definitions.pop(aliases.get(name, name), ()):
            pending += _run_on_use(definition)
    return False


def _definitions_and_aliases(
    trees: list[ast.Module],
) -> tuple[dict[str, list[ast.AST]], dict[str, str]]:
    definitions: dict[str, list[ast.AST]] = {}
    aliases: dict[str, str] = {}
    for tree in trees:
        for node in statements_in(tree):
            if isinstance(node, Function | ast.ClassDef):
                definitions.setdefault(node.name, []).append(node)
            elif isinstance(node, ast.ImportFrom):
                aliases.update({alias.asname: alias.name for alias in node.names if alias.asname})
    return definitions, aliases


def _run_on_import(tree: ast.Module, is_main: bool) -> Iterator[ast.AST]:
    for statement in tree.body:
        if isinstance(statement, Function):
            if statement.decorator_list and is_main:
                yield ast.Name(statement.name)  # A decorator may register it as a command.
        elif not isinstance(statement, ast.ClassDef) and (is_main or not _is_main_guard(statement)):
            yield from ast.walk(statement)


def _run_on_use(definition: ast.AST) -> Iterator[ast.AST]:
    if not isinstance(definition, ast.ClassDef):
        yield from ast.walk(definition)
        return
    # Its other methods count once their names are used.
    for node in [*definition.bases, *definition.body]:
        if not isinstance(node, Function) or node.name.startswith("__") or node.name == "forward":
            yield from ast.walk(node)


def _module_path(path: Path) -> Path:
    if path.name == "__init__.py":
        return path.parent
    return path.with_suffix("")


def _imported_names(tree: ast.Module) -> Iterator[str]:
    for node in statements_in(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            prefix = f"{node.module}." if node.module else ""
            yield from (prefix + alias.name for alias in node.names)
