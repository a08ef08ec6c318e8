"""The host of safegrad's own runs: isolates the program, ends it at the horizon, and writes the process's record."""

from __future__ import annotations

import json
import multiprocessing
import os
import random
import time
from functools import partial
from importlib import metadata
from time import monotonic

from .. import torch_api
from ..isolation import unconfined
from ..isolation.audit import Audit
from ..isolation.borrowing import Maps
from ..isolation.native import redirect_native_files
from ..isolation.network import NetworkGuard
from ..isolation.overlay import Overlay, Transform
from ..isolation.redirect import redirect_files
from ..isolation.repeatable import make_repeatable
from ..isolation.scratch import Scratch
from ..isolation.stand_in import idioms, source
from ..isolation.uploads import Uploads
from ..isolation.visible_devices import keep_device
from ..places import raised_at, resolve
from ..protocol import Plan, Stack, confines_files, steps_before
from ..recording.recorder import is_rank
from ..saved_steps.replay import Replay
from ..session import Session
from ..tracing.instrument import instrument
from ..tracing.tracker import Tracker
from . import libraries, markers
from .branching import Branching
from .children import pass_probe_on
from .exits import Exits

SECONDS_BETWEEN_STEPS_SHOWN = 0.25

# Here, so that a fork server does it once.
torch_api.load_compiler()
FIRST_NODE = torch_api.next_node_number() if torch_api.numbers_nodes() else 0


class IsolatedRun:
    current: IsolatedRun | None = None

    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self.session = Session(plan, self._end_at_horizon)
        self.record = self.session.record
        self.patches = self.session.patches
        self.replay = plan["start"] and Replay(plan["start"], self.session.recorder)
        self.overlay = Overlay(plan, _transforms(plan, self.replay))
        self.scratch = Scratch(plan)
        self.maps = Maps(self.scratch, self._watch_termination)
        self.uploads = Uploads(self.scratch.notes)
        self.exits = Exits(self._fail, self._finish)
        self.lineage = ""  # which fork of which fork this process is
        self._begin_process()

    def _begin_process(self) -> None:
        self.started = time.time_ns()
        self.shown_at = monotonic()
        self.forks = 0
        self.is_training = False
        self.is_finished = False

    def start(self) -> None:
        self.patches.replace(IsolatedRun, "current", self)
        markers.announce(self.plan["folder"])
        make_repeatable(self.patches, self.plan["determinism"])
        keep_device(self.patches, self.plan["device"])
        self._isolate()
        if self.plan["cuda_on_cpu"]:
            idioms.install(self.patches, self.session.recorder.threads)
        self.overlay.install(self.patches)
        self.session.recorder.on_backward = self._note_training
        if self.replay:
            self.replay.install(self.patches)
        if not self.plan["is_alone"]:
            self.session.start()
        self.exits.install(self.patches)
        pass_probe_on(self.patches)
        # Python cannot remove these, so they ask whether this run is still the current one.
        os.register_at_fork(before=self._count_fork, after_in_child=self._begin_fork)
        tracker = self.session.tracker
        if tracker and (seconds := self.plan["branches_after"]) is not None:
            branching = Branching(self.plan["scratch"])
            tracker.before_first_graph = partial(self._branch, tracker, branching, monotonic() + seconds)

    def _branch(self, tracker: Tracker, branching: Branching, not_before: float) -> None:
        """Called before each operation on a weight. Some make no graph, as `detach` does not."""
        is_pristine = not self.lineage and not self.is_training and not _has_made_nodes()
        if is_pristine and monotonic() < not_before:
            return
        tracker.before_first_graph = None
        if is_pristine and branching.branch():
            markers.announce(self.plan["folder"])
            with open(os.path.join(self.plan["scratch"], "plan"), encoding="utf-8") as stream:
                self.session.replan(json.load(stream))

    def _isolate(self) -> None:
        redirect_files(self.patches, self.scratch)
        redirect_native_files(self.patches, self.scratch, self.overlay)
        self.scratch.lay(self.plan["layered"])
        self.maps.install(self.patches)
        audit = Audit(self.scratch)
        audit.install(self.patches)
        if not self.plan["allows_network"]:
            NetworkGuard(self.plan, self.scratch.writable).install(self.patches)
        if unconfined.refuses_programs(self.plan):
            unconfined.refuse_programs(self.patches, audit)
        if not confines_files(self.plan["confinement"]) and not self.plan["allows_unconfined"]:
            unconfined.refuse_native_writes(self.patches, audit, self.overlay)

    def _fail(self, error: BaseException) -> None:
        if not self.plan["allows_network"]:
            self.uploads.note_hub(error)
        if not self.uploads.ends_program(error):
            self.session.fail(self.uploads.hidden_fault(error) or error)
            return
        own = [place for place in resolve(raised_at(error.__traceback__)) if place[0] in self.plan["files"]]
        where = f"{os.path.basename(own[0][0])}:{own[0][1]}" if own else "its upload"
        self.scratch.notes.add("end", where)
        # A launcher would end the other ranks, before they have reported, if this one failed.
        self.exits.finish()
        os._exit(0)

    def _count_fork(self) -> None:
        self.forks += 1

    def _begin_fork(self) -> None:
        if IsolatedRun.current is not self:
            return
        markers.announce(self.plan["folder"])
        self.lineage += f".{self.forks}"
        # Python has just seeded it from the operating system.
        random.seed(self.lineage)
        self._begin_process()
        self.session.begin_fork()
        self.uploads.training = {}
        if self.maps.open:
            self._watch_termination()

    def _note_training(self) -> None:
        self.uploads.note_backward()
        self._show_step()
        if self.is_training or self.is_finished:
            return
        self.is_training = True
        markers.leave(self.plan["folder"], "training")
        self._watch_termination()

    def _show_step(self) -> None:
        if monotonic() > self.shown_at + SECONDS_BETWEEN_STEPS_SHOWN:
            self.shown_at = monotonic()
            markers.show_step(self.plan["folder"], steps_before(self.plan) + self.session.recorder.iteration)

    def _watch_termination(self) -> None:
        """For a process that has something to report."""
        # A rank that waits for its peers runs no handler, and would outlast the signal.
        if not is_rank():
            self.exits.watch_termination(self.patches)

    def _end_at_horizon(self) -> None:
        """An exception could be caught, and would run the program's cleanup."""
        self.record["stopped"] = True
        self.exits.finish()
        os._exit(0)

    def _finish(self) -> None:
        """The isolation stays on, for the program's threads and finalizers may still run."""
        if self.is_finished:
            return
        self.is_finished = True
        self.maps.look_for_writes()
        try:
            self.session.finish()
        except Exception as error:
            # Without a record, the program would seem to have run no backward.
            self.session.fail(error)
        if self.replay:
            self.replay.finish()
        self.record["opened"] = sorted(self.scratch.opened)
        self.record["packages"] = _packages(self._faulty_files() - set(self.plan["files"]))
        self.record["libraries"] = libraries.in_use(self.overlay.files)
        self._write_record()

        if self.record["stopped"] or self.record["failure"]:
            markers.leave(self.plan["folder"], "halted")
            if is_rank():
                markers.leave(self.plan["folder"], "deserter")
        if self.is_training:
            markers.withdraw(self.plan["folder"], "training")
            self.scratch.notes.add("trained", str(os.getpid()))

    def _write_record(self) -> None:
        """Names sort in the order in which the workers were built, and else in which the processes started."""
        numbers = vars(multiprocessing.current_process())["_identity"]
        worker = ".".join(f"{number:06}" for number in numbers)
        path = os.path.join(self.plan["folder"], f"{worker}-{self.started}-{os.getpid()}")
        # The process may be killed at any moment, so the record gets its name only once it is whole.
        with open(path + ".part", "w", encoding="utf-8") as stream:
            stream.write(json.dumps(self.record))
        os.replace(path + ".part", path + ".json")

    def _faulty_files(self) -> set[str]:
        """The innermost file of each stack of a fault or a failure."""
        stacks: list[Stack] = []
        for fault in (*self.record["faults"], *self.record["violations"]):
            stacks += fault["stacks"].values()
        for failure in (self.record["failure"], *self.record["caught"].values()):
            if failure:
                stacks.append(failure["stack"])
        return {stack[0][0] for stack in stacks if stack}


def _has_made_nodes() -> bool:
    return not torch_api.numbers_nodes() or torch_api.next_node_number() > FIRST_NODE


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


def _transforms(plan: Plan, replay: Replay | None) -> list[Transform]:
    transforms: list[Transform] = []
    if plan["cuda_on_cpu"]:
        transforms.append(source.rewrite)
    if plan["interventions"] and "bare" not in plan["interventions"]:
        transforms.append(instrument)
    if replay:
        transforms.append(replay.rewriting)
    return transforms
