"""Sets the probe up in a process, and writes the process's record when it ends."""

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

import torch

from .. import places, torch_api
from ..failures import describe_failure
from ..isolation import devices
from ..isolation.overlay import Overlay
from ..isolation.redirect import redirect_writes
from ..isolation.repeatable import make_repeatable
from ..protocol import Plan, blank_record
from ..recording.recorder import Recorder
from ..tracing.instrument import instrument
from ..tracing.tracker import Tracker
from .processes import announce_group


class Session:
    current: Session | None = None

    def __init__(self, plan: Plan) -> None:
        self.plan, self.record = plan, blank_record()
        self.record["torch"] = str(torch.__version__)
        self.recorder = Recorder(plan, self.record, self.stop)
        transforms = [*([devices.rewrite] if plan["cuda_on_cpu"] else []), *([instrument] if plan["aids"] else [])]
        self.overlay = Overlay(plan, transforms)
        self.tracker = Tracker(plan, self.recorder) if plan["aids"] else None
        self.name = f"{time.time_ns()}-{os.getpid()}"
        self.finished = False

    def start(self) -> None:
        Session.current = self
        announce_group(self.plan["folder"])
        make_repeatable()
        self.scratch = redirect_writes(self.plan, self.overlay)
        if self.plan["cuda_on_cpu"]:
            devices.install()
        places.project_files.update(self.plan["files"])
        self.overlay.install()
        self.recorder.install()
        if self.tracker:
            self.tracker.install()
        self._watch_exits()

    def _watch_exits(self) -> None:
        show_error, run = sys.excepthook, multiprocessing.process.BaseProcess.run

        def excepthook(kind: Any, error: BaseException, traceback: Any) -> None:
            self.fail(error)
            show_error(kind, error, traceback)

        @functools.wraps(run)
        def run_child(process: Any) -> None:
            # A forked child, such as a data loader's worker, must not report its parent's past as its own.
            if not self.name.endswith(f"-{os.getpid()}"):
                self.name = f"{time.time_ns()}-{os.getpid()}"
                self.record.update(steps=[], backwards=[], faults=[], readouts=[], graphs=[], caught={}, iterations=0)
            try:
                run(process)
            except SystemExit as leaving:
                # `torch.multiprocessing.spawn` turns a child's exception into an exit.
                if leaving.code and leaving.__context__:
                    self.fail(leaving.__context__)
                raise
            except BaseException as error:
                self.fail(error)
                raise
            finally:
                self.finish()

        sys.excepthook = excepthook
        multiprocessing.process.BaseProcess.run = run_child  # pyright: ignore[reportAttributeAccessIssue]
        atexit.register(self.finish)

    def fail(self, error: BaseException) -> None:
        if self.record["failure"] is None:
            self.record["failure"] = describe_failure(error, self.recorder.step, self.recorder.iteration)

    def stop(self) -> None:
        """Ends the process at the step limit. An exception could be caught, and would run the program's cleanup."""
        self.record["stopped"] = True
        self.finish()
        os._exit(0)

    def finish(self) -> None:
        if self.finished:
            return
        self.finished = True
        with torch_api.unobserved():
            self.recorder.finish()
            if self.tracker:
                self.tracker.finish()
        self.record["opened"] = sorted(self.scratch.opened)
        self.record["packages"] = self._packages()
        path = os.path.join(self.plan["folder"], self.name)
        with open(path + ".part", "w", encoding="utf-8") as stream:
            stream.write(json.dumps(self.record))
        os.replace(path + ".part", path + ".json")

    def _packages(self) -> dict[str, str]:
        stacks = [stack for fault in self.record["faults"] for stack in fault["stacks"].values()]
        stacks += [failure["stack"] for failure in (self.record["failure"], *self.record["caught"].values()) if failure]
        paths = {place[0] for stack in stacks for place in stack[:1]} - set(self.plan["files"])
        packages = {}
        for distribution in metadata.distributions() if paths else ():
            root = os.path.realpath(str(distribution.locate_file("")))
            inside = {os.path.relpath(path, root): path for path in paths if path.startswith(root + os.sep)}
            for file in (distribution.files or ()) if inside else ():
                if str(file) in inside:
                    packages[inside[str(file)]] = f"{distribution.metadata['Name']} {distribution.version}"
        return packages
