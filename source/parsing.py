"""Finds the syntax errors of many files, on several cores.

The workers are plain forks. A process pool needs threads, and waits for ever if a limit on memory
keeps one of them from starting.
"""

import contextlib
import copy
import gc
import json
import os
import signal
import sys
import threading
from collections.abc import Iterator
from typing import TextIO

from .errors import InputError
from .text import SourceFile, shown

CHARACTERS_PER_WORKER = 1_000_000  # Less is parsed sooner than a process is started for it.


def syntax_errors(files: list[SourceFile]) -> list[str | None]:
    """For each file, why it cannot be parsed, or None. No tree is kept."""
    characters = sum(len(file.text) for file in files)
    workers = min(_usable_cores(), len(files), characters // CHARACTERS_PER_WORKER)
    if workers > 1:
        # Where the system allows no fork, the files are parsed here after all.
        with contextlib.suppress(OSError):
            return _in_workers(files, workers)
    return list(map(_syntax_error, files))


def _in_workers(files: list[SourceFile], workers: int) -> list[str | None]:
    # Dealt out by size, so that the shares take about as long.
    by_size = sorted(files, key=lambda file: len(file.text))
    shares = [by_size[first::workers] for first in range(workers)]
    errors = {}
    with contextlib.ExitStack() as running:
        pipes = [running.enter_context(_worker(share)) for share in shares]
        for share, pipe in zip(shares, pipes, strict=True):
            for file, error in zip(share, _answers(pipe, share), strict=True):
                errors[file.path] = error
    return [errors[file.path] for file in files]


def _answers(pipe: TextIO, share: list[SourceFile]) -> list[str | None]:
    answers = [json.loads(line) for line in pipe if line.endswith("\n")]
    if len(answers) == len(share):
        return answers
    # What has ended the worker, such as the kernel's lack of memory, would end this process too.
    fatal, *rest = share[len(answers) :]
    refusal = f"{shown(fatal.path)}: Python's parser died on it; leave it out with --exclude"
    return [*answers, refusal, *_in_workers(rest, 1)]


@contextlib.contextmanager
def _worker(share: list[SourceFile]) -> Iterator[TextIO]:
    """A pipe that gets a line of JSON for each file."""
    reader, writer = os.pipe()
    with open(reader, encoding="ascii") as pipe:
        with open(writer, "w", encoding="ascii") as answers:
            child = os.fork()
            if child == 0:
                try:
                    pipe.close()
                    gc.disable()
                    for file in share:
                        print(json.dumps(_syntax_error(file)), file=answers, flush=True)
                finally:
                    os._exit(0)
        try:
            yield pipe
        finally:
            # A caller that ignores SIGCHLD has no child left to wait for.
            with contextlib.suppress(ChildProcessError):
                if os.waitpid(child, os.WNOHANG) == (0, 0):
                    os.kill(child, signal.SIGKILL)
                    os.waitpid(child, 0)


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
