"""Spares later runs the import of large libraries that an earlier run has shown the program to use.

The process from which runs are forked imports them once. That is sound only for a library that imports neither torch
nor the project, since it would keep the functions that the probe is yet to replace.
"""

from __future__ import annotations

import gc
import importlib
import importlib.util
import os
import sys
from collections.abc import Collection
from types import ModuleType

LIBRARIES = ("scipy", "sklearn", "pandas")


def in_use(project_files: Collection[str]) -> dict[str, list[str]]:
    """For the `__init__.py` of each library that is loaded, its name and then its public modules that are."""
    found = {}
    for library in LIBRARIES:
        package = sys.modules.get(library)
        file = vars(package).get("__file__") if type(package) is ModuleType else None
        # A variable such as SCIPY_ARRAY_API is read at the import, and the program may have set it.
        has_settings = any(variable.startswith(library.upper()) for variable in os.environ)
        if not file or has_settings:
            continue
        folder = os.path.dirname(os.path.realpath(file)) + os.sep
        if not any(path.startswith(folder) for path in project_files):
            loaded = [name for name in list(sys.modules) if name.partition(".")[0] == library]
            found[file] = sorted(name for name in loaded if "._" not in name)
    return found


def preload(libraries: dict[str, list[str]]) -> None:
    for file, names in libraries.items():
        if all(name in sys.modules for name in names):
            continue
        # The program may have found another copy, through a folder that it adds to `sys.path`.
        spec = importlib.util.find_spec(names[0])
        if spec is None or spec.origin != file:
            continue
        before = set(sys.modules)
        try:
            for name in names:
                importlib.import_module(name)
        except Exception:
            # It needs something that the program does first, such as `np.float = float`.
            for name in set(sys.modules) - before:
                del sys.modules[name]
        # As for torch: a collection in a run would copy all their memory.
        gc.freeze()
