"""`safegrad check`: the findings that source alone makes certain."""

import contextlib
import copy
import gc
import os
import sys
import threading
from collections.abc import Sequence
from pathlib import Path

from ..source.discovery import Exclusion, read_all
from ..source.errors import InputError
from ..source.text import SourceFile, Sources
from ..verification.verdicts import plural
from .report import Report, Result
from .selection import static_findings
from .settings import Settings

CHARACTERS_PER_WORKER = 1_000_000  # Less is parsed sooner than a process is started for it.


def check(paths: Sequence[Path], settings: Settings) -> Report:
    sources, problems = _load(paths, settings.exclusion)
    found = static_findings(sources, settings)
    files = plural(len(sources), "file")
    if found:
        result = Result("found", f"{plural(len(found), 'finding')} in {files}", tuple(found))
    else:
        result = Result("clean", f"no fault in the source of {files}")
    return Report((result,), sources, sources, tuple(problems))


def _load(paths: Sequence[Path], exclusion: Exclusion | None) -> tuple[Sources, list[str]]:
    """As `load`, but keeps no trees: the analysis needs few of them, and they are large."""
    files, problems = read_all(paths, exclusion)
    errors = _syntax_errors(list(files.values()))
    sources = {}
    for (path, file), error in zip(files.items(), errors, strict=True):
        if error:
            problems.append(error)
        else:
            sources[path] = file
    return sources, problems


def _syntax_errors(files: list[SourceFile]) -> list[str | None]:
    characters = sum(len(file.text) for file in files)
    workers = min(_usable_cores(), characters // CHARACTERS_PER_WORKER)
    if workers > 1:
        from concurrent.futures import BrokenExecutor, ProcessPoolExecutor
        from multiprocessing import get_context

        # Where the system allows no pool, the files are parsed here after all.
        with (
            contextlib.suppress(OSError, NotImplementedError, BrokenExecutor),
            ProcessPoolExecutor(workers, get_context("fork"), initializer=gc.disable) as pool,
        ):
            return list(pool.map(_syntax_error, files, chunksize=16))
    return list(map(_syntax_error, files))


def _usable_cores() -> int:
    # A fork is unsafe on macOS and beside threads,
    # and a fresh interpreter would run the caller's script again.
    may_have_threads = threading.active_count() > 1 or "torch" in sys.modules
    if sys.platform != "linux" or may_have_threads:
        return 1
    return len(os.sched_getaffinity(0))


def _syntax_error(file: SourceFile) -> str | None:
    try:
        # A file caches its tree, so it is a copy that is parsed.
        _ = copy.copy(file).tree
    except InputError as error:
        return str(error)
    return None
