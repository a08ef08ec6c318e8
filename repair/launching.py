"""The commands with which a user may start a script: as a file, or as a module of its package."""

import ast
import os
from pathlib import Path

from ..analysis.syntax import import_path, imports_in, statements_in
from ..source.text import SourceFile
from ..verification.running.runs import Program


def ways_to_start(file: SourceFile, folder: Path) -> tuple[Program, ...]:
    """The likeliest first. `folder` is the one that the user gave, or that of the file they named."""
    as_file = _as_file(file.path, folder)
    root = import_root(file, folder)
    if root is None:
        return (as_file,)
    as_module = _as_module(file.path, root)
    if root == folder:
        return (as_module,)

    # As in a `src/` layout: the imports may need one folder, and the paths of the data the other.
    if not _relative_depth(file):
        return (as_file, as_module)
    if root.is_relative_to(folder):
        return (as_module, _as_module(file.path, folder))
    return (as_module,)


def import_root(file: SourceFile, folder: Path) -> Path | None:
    """The folder in which `python -m` finds a script. None for one that is run as a file."""
    script = file.path
    if script.suffix != ".py" or "." in script.stem:
        return None
    depth = _relative_depth(file)
    imported = _imported_packages(file)
    if not depth and any(_is_module(script.parent / name) for name in imported):
        # Only a file that is run by its path finds its siblings by their bare names.
        return None

    for height, package in enumerate(script.parents, 1):
        if not (package / "__init__.py").is_file():
            if height > depth:
                break
            continue
        # Many projects have an `__init__.py` at their top, and are no package for all that.
        is_below_folder = not folder.is_relative_to(package)
        if is_below_folder or package.name in imported:
            depth = max(depth, height)
    if not 0 < depth < len(script.parents):
        return None
    return script.parents[depth]


def _as_file(script: Path, folder: Path) -> Program:
    name = os.path.relpath(script, folder)
    if name.startswith("-"):
        # Python would read it as a flag.
        name = os.path.join(".", name)
    return Program(("python", name), folder)


def _as_module(script: Path, root: Path) -> Program:
    module = script.parent if script.stem == "__main__" else script.with_suffix("")
    return Program(("python", "-m", ".".join(module.relative_to(root).parts)), root)


def _is_module(stem: Path) -> bool:
    """Whether it is a module, other than a namesake of the package that it lies in."""
    if stem.name == stem.parent.name:
        return False
    return (stem / "__init__.py").is_file() or (stem.parent / f"{stem.name}.py").is_file()


def _relative_depth(file: SourceFile) -> int:
    """The most dots of a relative import. One under `try` may have a fallback for a plain script."""
    statements = [node for node in file.tree.body if not isinstance(node, ast.Try)]
    nested = [inner for node in statements for inner in statements_in(node)]
    levels = (node.level for node in (*statements, *nested) if isinstance(node, ast.ImportFrom))
    return max(levels, default=0)


def _imported_packages(file: SourceFile) -> set[str]:
    """The first name of each absolute import."""
    return {import_path(*found).partition(".")[0] for found in imports_in(file.tree)} - {""}
