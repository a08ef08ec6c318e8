"""Chooses the programs to run, and the commands with which a user may start each."""

import ast
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from ...analysis.entry_points import NEVER_RUN, training_scripts
from ...analysis.syntax import import_path, imports_in, statements_in
from ...source.errors import TooManyScripts
from ...source.text import SourceFile, Sources, shown
from ...verification.running.runs import Program
from ..report import Result
from ..settings import Settings

MOST_UNASKED = 4  # scripts that are run without the user naming any
MOST_LISTED = 5  # in the note on those that were not run


@dataclass(frozen=True)
class EntryPoint:
    ways: tuple[Program, ...]  # to start it, the likeliest first
    is_named: bool  # by the user, and not found in a folder


def entry_points(paths: Sequence[Path], sources: Sources, settings: Settings) -> tuple[list[EntryPoint], list[Result]]:
    """What to run, and a note on the scripts that train and are left out."""
    if settings.run:
        program = Program(settings.run, command_folder(settings))
        return [EntryPoint((program,), is_named=True)], []

    given = [path.resolve() for path in paths]
    scripts = {script: _folder_of(script, given) for script in training_scripts(sources)}
    named = [script for script in scripts if script in given]
    of_libraries = _in_libraries(scripts, sources)
    found = [script for script in scripts if script not in given and script not in of_libraries]
    if any(not set(script.parents).isdisjoint(given) for script in named):
        # To name a script along with its folder is to choose it.
        found = []
    if len(found) > MOST_UNASKED:
        ways = {script: ways_to_start(sources[script], scripts[script]) for script in found}
        raise TooManyScripts({script: _described(first) for script, (first, *_) in ways.items()})

    chosen, left_out = [], []
    for script, folder in scripts.items():
        if script in named or script in found:
            chosen.append(EntryPoint(ways_to_start(sources[script], folder), script in named))
        else:
            left_out.append(script)
    return chosen, [_not_run(left_out)] if left_out else []


def command_folder(settings: Settings) -> Path:
    return settings.origins.get("run", Path.cwd())


def _described(program: Program) -> str:
    where = "" if program.folder == Path.cwd() else f" in {shown(program.folder)}"
    return f"`{program}`{where}"


def _folder_of(script: Path, given: list[Path]) -> Path:
    """The folder that was given, or that of the file that was."""
    folders = (path if path.is_dir() else path.parent for path in given)
    return next(folder for folder in folders if script.is_relative_to(folder))


def _in_libraries(scripts: dict[Path, Path], sources: Sources) -> set[Path]:
    """A package with a training script beside it, or above it, is that script's library."""
    roots = {script: import_root(sources[script], folder) for script, folder in scripts.items()}
    homes = {script.parent for script, root in roots.items() if root is None}
    in_libraries = set()
    for script, root in roots.items():
        # A module may be run as a file, and still lie in a package.
        packages = [folder for folder in script.parents if folder / "__init__.py" in sources]
        if root is not None:
            packages.append(script.parent)
        if any(not homes.isdisjoint(package.parents) for package in packages):
            in_libraries.add(script)
    return in_libraries


def _not_run(scripts: list[Path]) -> Result:
    return Result("clean", f"note: not run: {listed(scripts)}; to run one, give its command after `--`")


def listed(scripts: list[Path]) -> str:
    names = ", ".join(map(shown, scripts[:MOST_LISTED]))
    if len(scripts) > MOST_LISTED:
        names += f" and {len(scripts) - MOST_LISTED} more"
    return names


def scripts_not_run(paths: Sequence[Path], sources: Sources) -> list[Path]:
    """For where none is known to train: those that still may, through a library whose trainer safegrad does not know.

    Any other file only defines things, so its source is all that there is to look at.
    """
    named = {path.resolve() for path in paths}
    scripts = []
    for path, file in sources.items():
        is_in_package = path.with_name("__init__.py") in sources
        may_train = "torch" in file.text and not is_in_package and path.name not in NEVER_RUN
        if (path in named or may_train) and _does_work(file.tree):
            scripts.append(path)
    return scripts


def _does_work(module: ast.Module) -> bool:
    for statement in module.body:
        match statement:
            case ast.For() | ast.While() | ast.With() | ast.Expr(ast.Call()):
                return True
            case ast.If(test) if "__main__" in ast.unparse(test):
                return True
    return False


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
