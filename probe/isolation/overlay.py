"""Lays other texts over the project's files as they are imported, so that nothing is copied or changed on disk."""

from __future__ import annotations

import ast
import hashlib
import io
import linecache
import marshal
import os
import runpy
import sys
import types
from collections.abc import Callable, Iterable
from functools import partial
from importlib.machinery import FileFinder, ModuleSpec, SourceFileLoader
from importlib.util import decode_source, spec_from_file_location
from types import CodeType
from typing import Any

from ..patches import Patches
from ..protocol import Plan

Transform = Callable[[ast.Module, str], ast.Module]
EXTRA_RECURSION = 10_000


class Overlay:
    def __init__(self, plan: Plan, transforms: list[Transform]) -> None:
        self.texts = plan["overlay"]
        self.files = set(plan["files"])
        self.transforms = transforms
        self.code_folder = plan["code_folder"]
        self.lacking = {path for path, contents in plan["layered"].items() if contents is None}
        self.added = {path for path in self.texts if not os.path.exists(path)}
        self.after_import: dict[str, Callable[[Any], None]] = {}

    def once_imported(self, name: str, patch: Callable[[Any], None]) -> None:
        """Calls `patch` with a module, now or when the program imports it."""
        self.after_import[name] = patch
        if name in sys.modules:
            patch(sys.modules[name])

    def covers(self, filename: str) -> bool:
        path = os.path.realpath(filename)
        return path in self.texts or (bool(self.transforms) and path in self.files)

    def compile(self, filename: str) -> types.CodeType:
        path = os.path.realpath(filename)
        if path in self.texts:
            text = self.texts[path]
            show_source(filename, text)
        else:
            with open(path, "rb") as stream:
                text = decode_source(stream.read())
        transforms = self.transforms if path in self.files else []
        inputs = [filename, text, *(transform.__name__ for transform in transforms)]
        return cached_code(self.code_folder, inputs, partial(_compiled, text, filename, transforms))

    def install(self, patches: Patches) -> None:
        if self.added or self.lacking:
            self._patch_finding(patches)
        self._patch_modules(patches)
        self._patch_scripts(patches)

    def _patch_finding(self, patches: Patches) -> None:
        find_on_disk = FileFinder.find_spec

        def find_spec(finder: Any, fullname: str, target: Any = None) -> ModuleSpec | None:
            spec = self._added_module(finder.path, fullname) or find_on_disk(finder, fullname, target)
            if spec and spec.origin and os.path.realpath(spec.origin) in self.lacking:
                return None
            return spec

        patches.replace(FileFinder, "find_spec", find_spec)
        sys.path_hooks.append(self._finder_of_added_folder)
        patches.on_undo(sys.path_hooks.remove, self._finder_of_added_folder)

    def _patch_modules(self, patches: Patches) -> None:
        get_code = SourceFileLoader.get_code
        exec_module = SourceFileLoader.exec_module

        def load_module(loader: SourceFileLoader, fullname: str) -> Any:
            filename = loader.get_filename(fullname)
            # A run writes no bytecode, so Python would compile a fresh checkout again each time.
            is_ours = self.covers(filename) or os.path.realpath(filename) in self.files
            return self.compile(filename) if is_ours else get_code(loader, fullname)

        def run_module(loader: SourceFileLoader, module: types.ModuleType) -> None:
            exec_module(loader, module)
            if module.__name__ in self.after_import:
                self.after_import[module.__name__](module)

        patches.replace(SourceFileLoader, "exec_module", run_module)
        patches.replace(SourceFileLoader, "get_code", load_module)

    def _patch_scripts(self, patches: Patches) -> None:
        """multiprocessing loads the main script of a spawned process through runpy."""
        code_from_file = vars(runpy)["_get_code_from_file"]

        def load_script(*args: Any) -> Any:
            filename = args[-1]
            if not self.covers(filename):
                return code_from_file(*args)
            code = self.compile(filename)
            # Older Pythons pass the run's name too, and expect the file's name back.
            return (code, filename) if len(args) == 2 else code

        patches.replace(runpy, "_get_code_from_file", load_script)

    def _added_module(self, folder: str, fullname: str) -> ModuleSpec | None:
        """The import system lists folders past the file layer, and so would miss what a patch adds."""
        stem = os.path.join(os.path.realpath(folder), fullname.rpartition(".")[2])
        for path in (os.path.join(stem, "__init__.py"), stem + ".py"):
            if path in self.added:
                return spec_from_file_location(fullname, path)
        has_code = os.path.exists(stem + ".py") or os.path.exists(os.path.join(stem, "__init__.py"))
        if has_code or not self._has_added(stem):
            return None
        namespace = ModuleSpec(fullname, None, is_package=True)
        namespace.submodule_search_locations = [stem]
        return namespace

    def _finder_of_added_folder(self, folder: str) -> FileFinder:
        if not self._has_added(os.path.realpath(folder)):
            raise ImportError(folder)
        return FileFinder(folder)

    def _has_added(self, folder: str) -> bool:
        return any(path.startswith(folder + os.sep) for path in self.added)

    def run_script(self, script: str) -> None:
        """Runs a file as `python script` does. Its variables stay alive, as they do there, until the process ends."""
        main = types.ModuleType("__main__")
        main.__file__ = os.path.abspath(script)
        sys.modules["__main__"] = main
        if script.endswith(".ipynb"):
            vars(main)["display"] = print
        sys.path.insert(0, os.path.dirname(os.path.realpath(script)))
        exec(self.compile(main.__file__), vars(main))


def show_source(filename: str, text: str) -> None:
    """TorchScript and `inspect` read source through linecache, which keeps an entry that has no time."""
    lines = io.StringIO(text, newline=None).readlines()
    linecache.cache[filename] = (len(text), None, lines, filename)


def _compiled(text: str, filename: str, transforms: list[Transform]) -> types.CodeType:
    return compiled_tree(ast.parse(text, filename), filename, transforms)


def compiled_tree(tree: ast.Module, filename: str, transforms: list[Transform], flags: int = 0) -> types.CodeType:
    # A long sum is a deep tree, which Python compiles from text but not, within its usual limit, from a tree.
    limit = sys.getrecursionlimit()
    sys.setrecursionlimit(limit + EXTRA_RECURSION)
    try:
        for transform in transforms:
            tree = transform(tree, os.path.realpath(filename))
        return compile(tree, filename, "exec", flags, dont_inherit=True)
    finally:
        sys.setrecursionlimit(limit)


def cached_code(folder: str, inputs: Iterable[str], build: Callable[[], CodeType]) -> CodeType:
    """`inputs` has every text that `build` depends on."""
    digest = hashlib.sha256(ascii([sys.version, sys.flags.optimize, *inputs]).encode())
    path = os.path.join(folder, digest.hexdigest())
    if os.path.exists(path):
        with open(path, "rb") as stream:
            return marshal.loads(stream.read())

    code = build()
    # Another process may read it at any moment, so it gets its name only once it is whole.
    part = f"{path}.{os.getpid()}.{id(code)}"
    with open(part, "wb") as stream:
        stream.write(marshal.dumps(code))
    os.replace(part, path)
    return code
