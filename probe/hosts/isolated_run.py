"""The host of safegrad's own runs: isolates the program, ends it at the horizon, and writes the process's record."""

from __future__ import annotations

import atexit
import functools
import json
import multiprocessing.process
import os
import sys
import time
from importlib import metadata
from typing import Any

from ..isolation import devices
from ..isolation.audit import Audit
from ..isolation.native import redirect_native_files
from ..isolation.overlay import Overlay, Transform
from ..isolation.redirect import redirect_files
from ..isolation.repeatable import make_repeatable
from ..isolation.scratch import Scratch
from ..protocol import Plan, Stack
from ..session import Session
from ..tracing.instrument import instrument
from .processes import announce_group


class IsolatedRun:
    current: IsolatedRun | None = None

    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self.session = Session(plan, self._end_at_horizon)
        self.record = self.session.record
        self.patches = self.session.patches
        self.overlay = Overlay(plan, _transforms(plan))
        self.scratch = Scratch(plan["scratch"], plan["writable"])
        self.name = _record_name()
        self.is_finished = False

    def start(self) -> None:
        self.patches.replace(IsolatedRun, "current", self)
        announce_group(self.plan["folder"])
        make_repeatable(self.patches)
        self._isolate_files()
        if self.plan["cuda_on_cpu"]:
            devices.install(self.patches)
        self.overlay.install(self.patches)
        self.session.start()
        self._watch_exits()

    def _isolate_files(self) -> None:
        redirect_files(self.patches, self.scratch)
        redirect_native_files(self.patches, self.scratch, self.overlay)
        self.scratch.lay(self.plan["layered"])
        Audit(self.scratch, self.record["refused"]).install(self.patches)

    def _watch_exits(self) -> None:
        show_error = sys.excepthook
        run = multiprocessing.process.BaseProcess.run

        def excepthook(kind: Any, error: BaseException, traceback: Any) -> None:
            self.session.fail(error)
            show_error(kind, error, traceback)

        @functools.wraps(run)
        def run_child(process: Any) -> None:
            is_forked = not self.name.endswith(f"-{os.getpid()}")
            if is_forked:
                self._begin_own_record()
            try:
                run(process)
            except SystemExit as leaving:
                # `torch.multiprocessing.spawn` turns a child's exception into an exit.
                if leaving.code and leaving.__context__:
                    self.session.fail(leaving.__context__)
                raise
            except BaseException as error:
                self.session.fail(error)
                raise
            finally:
                self.finish()

        self.patches.replace(sys, "excepthook", excepthook)
        self.patches.replace(multiprocessing.process.BaseProcess, "run", run_child)
        atexit.register(self.finish)
        self.patches.on_undo(atexit.unregister, self.finish)

    def _begin_own_record(self) -> None:
        """A forked child, such as a data loader's worker, must not report its parent's past as its own."""
        self.name = _record_name()
        self.record.update(steps=[], backwards=[], iterations=0)
        self.record.update(faults=[], readouts=[], graphs=[], caught={})
        self.record.update(objections=[], failure=None, failures=[], overslept=False)

    def _end_at_horizon(self) -> None:
        """An exception could be caught, and would run the program's cleanup."""
        self.record["stopped"] = True
        self.finish()
        os._exit(0)

    def finish(self) -> None:
        """The isolation stays on, for the program's threads and finalizers may still run."""
        if self.is_finished:
            return
        self.is_finished = True
        try:
            self.session.finish()
        except Exception as error:
            # Without a record, the program would seem to have run no backward.
            self.session.fail(error)
        self.record["opened"] = sorted(self.scratch.opened)
        self.record["packages"] = _packages(self._faulty_files() - set(self.plan["files"]))

        # The process may be killed at any moment, so the record gets its name only once it is whole.
        path = os.path.join(self.plan["folder"], self.name)
        with open(path + ".part", "w", encoding="utf-8") as stream:
            stream.write(json.dumps(self.record))
        os.replace(path + ".part", path + ".json")

    def _faulty_files(self) -> set[str]:
        """The innermost file of each stack of a fault or a failure."""
        stacks: list[Stack] = []
        for fault in self.record["faults"]:
            stacks += fault["stacks"].values()
        for failure in (self.record["failure"], *self.record["caught"].values()):
            if failure:
                stacks.append(failure["stack"])
        return {stack[0][0] for stack in stacks if stack}


def _packages(paths: set[str]) -> dict[str, str]:
    """The name and version of the distribution that installed each file. Listing those is slow."""
    if not paths:
        return {}
    packages = {}
    for distribution in metadata.distributions():
        root = os.path.realpath(str(distribution.locate_file("")))
        inside = {os.path.relpath(path, root): path for path in paths if path.startswith(root + os.sep)}
        if not inside:
            continue
        for file in map(str, distribution.files or ()):
            if file in inside:
                packages[inside[file]] = f"{distribution.metadata['Name']} {distribution.version}"
    return packages


def _transforms(plan: Plan) -> list[Transform]:
    transforms: list[Transform] = []
    if plan["cuda_on_cpu"]:
        transforms.append(devices.rewrite)
    if plan["aids"]:
        transforms.append(instrument)
    return transforms


def _record_name() -> str:
    """Sorts in the order in which the processes started."""
    return f"{time.time_ns()}-{os.getpid()}"
