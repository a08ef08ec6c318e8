"""Runs a program under the probe, with patched sources laid over the project."""

import contextlib
import itertools
import json
import logging
import re
import shutil
import sys
import tempfile
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Self

from ...probe.comparing.format import Comparing
from ...probe.protocol import EVERY_FILE, PLAN_VARIABLE, Means, Plan, Record
from ...probe.vocabulary import OTHER
from ...source.errors import InputError
from ...source.notebook import Notebook
from ...source.text import Sources, changed_files
from . import environment, logs, notes, room, saved_files, status, trunks
from .adjustments import Adjustments
from .runs import Allowances, Horizon, Program, Run, Setup
from .server import ForkServer, Server
from .trunks import Trunk

# A program that names none of these starts no ranks, and is spared the zygote.
STARTS_RANKS = re.compile("distributed|multiprocessing|torchrun|accelerate|lightning|num_workers")
# A program that writes to more borrowed files than this, one after another, gets a copy of each from then on.
MOST_UPDATED = 3
NOTHING_MORE = Allowances()


class Order(NamedTuple):
    """One run to make."""

    program: Program
    sources: Sources
    setup: Setup


@dataclass(eq=False)
class Job:
    order: Order
    number: int
    folder: Path
    had_company: bool = False  # whether another run went beside it
    is_cancelled: bool = False
    start: object = None  # see `Trunk`
    is_branch: bool = False  # whether it goes on from a trunk
    run: Run | None = None
    updated: frozenset[str] = frozenset()  # the files that it wrote to, and had no copy of


class Runner:
    """Holds one process with torch imported, from which each run is forked."""

    def __init__(
        self,
        on_disk: Sources,
        python: str,
        device: str,
        horizon: Horizon,
        timeout: float,
        until_failure: bool = False,
        allowances: Allowances = NOTHING_MORE,
    ) -> None:
        """`until_failure` says that the run which looks for a crash has no horizon."""
        self.until_failure = until_failure
        self.on_disk = on_disk
        self.python = python
        self.device = device
        self.horizon = horizon
        self.timeout = timeout
        self.allowances = allowances
        self.is_by_value = False  # whether runs record what it takes to pair their weights by value
        self.variables = environment.variables(python, device, allowances.network)

        self.torch = ""  # its version, once the server is ready
        self.has_cuda = False
        self.confinement: list[Means] = []
        self.count = 0  # of the runs so far
        self.asked = 0  # those of them that were waited for
        self.has_met_fault = False
        self.slots: dict[int, Job] = {}  # the runs under way
        self.likely: list[Order] = []  # the likeliest first
        self.ahead: list[Job] = []  # those of them that have been started
        self.trunks: list[Trunk] = []  # the oldest first
        self.slow_start = trunks.SLOW_START_SECONDS
        self.footprints: dict[Program, list[room.Footprint]] = {}
        self.libraries: defaultdict[Program, dict[str, list[str]]] = defaultdict(dict)  # see `probe/hosts/libraries.py`
        self.adjustments: defaultdict[Program, Adjustments] = defaultdict(Adjustments)
        self.updated: defaultdict[Program, set[str]] = defaultdict(set)  # see `probe/isolation/borrowing.py`

    def __enter__(self) -> Self:
        self.scratch = Path(tempfile.mkdtemp(prefix="safegrad-")).resolve()
        self.code_folder = self.scratch / "code"
        self.code_folder.mkdir()
        self.gradient_folder = self.scratch / "gradients"
        self.gradient_folder.mkdir()
        self.server = self._start_server()
        return self

    def _start_server(self) -> ForkServer:
        return Server(self.python, self.variables, self.scratch)

    def __exit__(self, *_: object) -> None:
        self.server.close()
        shutil.rmtree(self.scratch, ignore_errors=True)

    def wait_until_ready(self) -> None:
        if self.torch:
            return
        greeting = self.server.answer()
        if self.device == "cuda" and not greeting["cuda"]:
            installed = f"torch {greeting['torch']} in {self.python}"
            raise InputError(f"--device cuda: {installed} sees no CUDA device")
        self.torch = greeting["torch"]
        self.has_cuda = greeting["cuda"]
        self.confinement = greeting["confinement"]

    @contextlib.contextmanager
    def anticipating(self, orders: Iterable[Order]) -> Iterator[None]:
        """In this context, these runs may start beside one that is asked for. Those that nobody asks for are lost."""
        new = [order for order in orders if order not in self.likely]
        self.likely[:0] = new
        try:
            yield
        finally:
            self.likely = [order for order in self.likely if order not in new]
        self._cancel([job for job in self.ahead if job.order in new])

    def expect_alike(self, program: Program, known: Program) -> None:
        """Lets other runs go beside a program's first one, if they could beside those of a program like it."""
        if program not in self.footprints and known in self.footprints:
            self.footprints[program] = list(self.footprints[known])

    def run(self, program: Program, sources: Sources, setup: Setup) -> Run:
        self.wait_until_ready()
        order = Order(program, sources, setup)
        job = self._taken_over(order) or self._start(order)
        run = self._wait_for(job)

        if job.is_branch and _may_have_collided(run):
            # The trunk may have been killed, or be to blame.
            self._drop_trunks([trunk for trunk in self.trunks if trunk.start == job.start])
            job = self._start(order)
            run = self._wait_for(job)
        if job.had_company and not job.updated and _may_have_collided(run):
            self._cancel(self.ahead)
            with self._nothing_likely():
                job = self._start(order)
                run = self._wait_for(job)
        for record in run.records.values():
            self.libraries[program].update(record["libraries"])
        if job.updated - self.updated[program]:
            self._copy_from_now_on(program, job.updated)
            return self.run(program, sources, setup)
        adjusted = self.adjustments[program].after(run, setup)
        if adjusted != self.adjustments[program]:
            self.adjustments[program] = adjusted
            self._cancel(self.ahead)
            return self.run(program, sources, setup)
        return run

    def _copy_from_now_on(self, program: Program, files: frozenset[str]) -> None:
        if len(self.updated[program]) >= MOST_UPDATED:
            self.updated[program].add(EVERY_FILE)
        self.updated[program] |= files
        self._cancel(self.ahead)

    def _taken_over(self, order: Order) -> Job | None:
        self.likely = [other for other in self.likely if other != order]
        for job in self.ahead:
            if job.order == order:
                self.ahead.remove(job)
                return job
        return None

    @contextlib.contextmanager
    def _nothing_likely(self) -> Iterator[None]:
        likely, self.likely = self.likely, []
        try:
            yield
        finally:
            self.likely = likely

    def _wait_for(self, job: Job) -> Run:
        self.asked += 1
        while job.run is None:
            self._start_likely(job.order.program)
            with status.reporting(self.asked, self._runs_expected(job), job.folder / "records"):
                self._collect_one()
        self.has_met_fault |= not job.run.succeeded or bool(job.run.faults or job.run.violations)
        return job.run

    def _runs_expected(self, job: Job) -> int:
        """A program takes a plain and an observed run, and so does the patch for its fault."""
        is_patched = bool(changed_files(self.on_disk, job.order.sources))
        to_come = len(self.likely) + (2 if self.has_met_fault and not is_patched else 0)
        return max(self.asked + to_come, 2)

    def _start_likely(self, program: Program) -> None:
        started = [job.order for job in self.ahead]
        # One that can go on from a trunk is soon over, and a trunk serves one run at a time.
        waiting = [order for order in self.likely if order not in started and not self._trunk_for(order)]
        if not waiting:
            return
        earlier = self.footprints.get(program, [])
        most = room.runs_side_by_side(earlier, room.free_cores(), room.free_memory())
        for order in waiting[: max(most - len(self.slots), 0)]:
            self.ahead.append(self._start(order))

    def _cancel(self, jobs: list[Job]) -> None:
        self.ahead = [job for job in self.ahead if job not in jobs]
        for slot, job in self.slots.items():
            if job in jobs:
                job.is_cancelled = True
                self.server.send({"slot": slot, "cancel": True})
        while any(job.run is None for job in jobs):
            self._collect_one()

    def _start(self, order: Order) -> Job:
        self.count += 1
        trunk = self._trunk_for(order)
        folder = trunk.folder if trunk else self.scratch / f"run-{self.count}"
        for name in ("records", "tmp"):
            (folder / name).mkdir(parents=True, exist_ok=True)
        (folder / "plan").write_text(json.dumps(self._plan(order, folder)), encoding="utf-8")

        taken = {*self.slots, *(each.slot for each in self.trunks)}
        slot = trunk.slot if trunk else next(slot for slot in itertools.count() if slot not in taken)
        self.server.send({"slot": slot, **self._request(order, folder)})
        job = Job(order, self.count, folder, start=self._start_of(order), is_branch=bool(trunk))
        self.slots[slot] = job
        for running in self.slots.values():
            running.had_company |= len(self.slots) > 1
        return job

    def _start_of(self, order: Order) -> object:
        program, sources, setup = order
        learnt = (self.adjustments[program], frozenset(self.updated[program]))
        return program, frozenset(sources.values()), trunks.before_first_graph(setup), learnt

    def _trunk_for(self, order: Order) -> Trunk | None:
        return next((trunk for trunk in self.trunks if trunk.start == self._start_of(order)), None)

    def _may_leave_trunk(self, order: Order) -> bool:
        program, sources, setup = order
        earlier = self.footprints.get(program, [])
        if not (self.has_met_fault and "snapshot" in setup.interventions and earlier) or _may_start_ranks(
            program, sources
        ):
            return False
        is_slow = max(each.seconds for each in earlier) >= self.slow_start
        return is_slow and room.holds_one_more(earlier, room.free_memory())

    def _keep_trunk(self, job: Job, slot: int, run: Run) -> None:
        trunk = Trunk(slot, job.folder, job.start)
        is_wanted = not job.is_cancelled and trunks.has_readings(job.order.setup, run)
        is_new = all(other.start != job.start for other in self.trunks)
        self.trunks.append(trunk)
        self._drop_trunks(self.trunks[: -trunks.MOST_TRUNKS] if is_wanted and is_new else [trunk])

    def _drop_trunks(self, dropped: list[Trunk]) -> None:
        for trunk in (each for each in dropped if each.slot not in self.slots):
            self.trunks.remove(trunk)
            self.server.send({"slot": trunk.slot, "drop_trunk": True})
            shutil.rmtree(trunk.folder, ignore_errors=True)

    def _plan(self, order: Order, folder: Path) -> Plan:
        program, sources, setup = order
        # A notebook's file is JSON, so even an unchanged one runs from its text.
        notebooks = [file for file in sources.values() if isinstance(file, Notebook)]
        overlaid = [*changed_files(self.on_disk, sources), *notebooks]
        adjustments = self.adjustments[program]
        determinism = "strict" if adjustments.is_strict else "warn"
        own_folders = (folder, self.code_folder, self.gradient_folder)
        return Plan(
            folder=str(folder / "records"),
            files=[str(path) for path in sources],
            overlay={str(file.path): file.text for file in overlaid},
            layered={str(path): contents and str(contents) for path, contents in program.layered},
            scratch=str(folder),
            code_folder=str(self.code_folder),
            writable=[*map(str, own_folders), *environment.compiler_folders(self.variables)],
            caches=self._caches(program),
            updated=sorted(self.updated[program]),
            confinement=self.confinement,
            allows_network=self.allowances.network,
            allows_unconfined=self.allowances.unconfined,
            start=program.start and program.start.planned(),
            steps=setup.horizon.steps,
            seconds=setup.horizon.seconds,
            is_tentative=setup.is_tentative,
            window=setup.window,
            may_sleep=adjustments.may_sleep,
            branches_after=self.slow_start if self._may_leave_trunk(order) else None,
            copied=list(adjustments.copied),
            determinism=determinism if self.has_cuda else "off",
            device=self.device,
            expected=dict(setup.expected),
            forks_ranks=sys.platform == "linux" and _may_start_ranks(program, sources),
            cuda_on_cpu=program.cuda_on_cpu,
            libraries=self.libraries[program],
            is_alone=setup.is_alone,
            interventions=sorted(setup.interventions),
            intended=sorted(program.intended),
            jitter=setup.jitter,
            nudge=setup.planned_nudge(),
            # In float64, a program has other gradients.
            gradients=str(self.gradient_folder / f"{setup.gradients}-{'float64' in setup.interventions}"),
            disturbed=sorted(setup.disturbed),
            comparing=Comparing(without=sorted(program.without), traced=setup.traced) if self.is_by_value else None,
        )

    def _caches(self, program: Program) -> list[str]:
        return environment.caches(self.variables, program.folder)

    def _request(self, order: Order, folder: Path) -> dict[str, object]:
        return {
            "folder": str(order.program.folder),
            "timeout": order.setup.horizon.seconds if order.setup.is_alone else self.timeout,
            "log": str(folder / "log"),
            "environment": {
                PLAN_VARIABLE: str(folder / "plan"),
                "TMPDIR": str(folder / "tmp"),
            },
            **self._what_to_run(order),
        }

    def _what_to_run(self, order: Order) -> dict[str, object]:
        program = order.program
        command = list(program.command)
        if environment.is_python(command[0]):
            command[0] = self.python
        search_path = self.variables["PATH"]
        return {
            "command": command,
            "arguments": environment.python_arguments(program.command, program.folder, search_path),
        }

    def _collect_one(self) -> None:
        ending = self.server.answer()
        job = self.slots.pop(ending["slot"])
        program, sources, setup = job.order
        run = Run(
            {} if job.is_cancelled else _read_records(job.folder / "records"),
            code=ending["code"],
            output=logs.tail(job.folder / "log"),
            timeout=self.timeout,
            cuda_on_cpu=program.cuda_on_cpu,
            seconds=ending["seconds"],
            unrecorded=tuple(ending["unobserved"]),
            lacks_determinism=self.has_cuda and logs.lacks_determinism(job.folder / "log"),
            refusals=notes.refusals(job.folder, is_monitored="monitor" in self.confinement),
            files=saved_files.read(job.folder, program.folder) if setup.interventions and not job.is_cancelled else {},
        )
        job.run = notes.despite_refused_upload(run, job.folder)
        job.updated = notes.updated_files(job.folder)
        if not job.is_cancelled:
            footprint = room.footprint_of(job.run, ending["cpu_seconds"], ending["memory"])
            self.footprints.setdefault(program, []).append(footprint)
        if not job.is_cancelled and logs.logger.isEnabledFor(logging.DEBUG):
            is_patched = bool(changed_files(self.on_disk, sources) or program.layered)
            logs.log_run(job.number, program, is_patched, setup, job.run)
            logs.log_output(job.number, job.folder / "log")
        if not ending["has_trunk"]:
            self.trunks = [trunk for trunk in self.trunks if trunk.slot != ending["slot"]]
            shutil.rmtree(job.folder, ignore_errors=True)
        elif not job.is_branch:
            self._keep_trunk(job, ending["slot"], job.run)


def _may_start_ranks(program: Program, sources: Sources) -> bool:
    texts = [str(program), *(file.text for file in sources.values())]
    return any(map(STARTS_RANKS.search, texts))


def _may_have_collided(run: Run) -> bool:
    """A port, a lock, memory or time that another run took shows as a failure that is not autograd's."""
    return not run.succeeded and (run.failure is None or run.failure["kind"] == OTHER)


def _read_records(folder: Path) -> dict[str, Record]:
    """Records by process, in the order in which the processes started."""
    records: dict[str, Record] = {}
    for path in sorted(folder.glob("*.json")):
        record: Record = json.loads(path.read_text(encoding="utf-8"))
        name = record["process"] if record["backwards"] or record["steps"] else "helper"
        namesakes = sum(key.partition(" #")[0] == name for key in records)
        if namesakes:
            name = f"{name} #{namesakes + 1}"
        records[name] = record
    return records
