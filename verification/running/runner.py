"""Runs a program under the probe, with patched sources laid over the project."""

import contextlib
import json
import logging
import shutil
import subprocess
import tempfile
import time
from pathlib import Path
from typing import Any, Self

from ...probe.protocol import PLAN_VARIABLE, Plan, Record
from ...source.errors import InputError
from ...source.notebook import Notebook
from ...source.text import Sources, changed_files
from ..verdicts import plural
from . import environment
from .runs import Horizon, Program, Run, Setup

OUTPUT_BYTES = 4000  # of a program's output, that a `Run` keeps
LOGGED_BYTES = 1_000_000  # that the debug log shows
SERVE = "import sys; from safegrad_probe.probe.hosts.server import serve; serve(sys.argv[1])"

logger = logging.getLogger("safegrad")


class Runner:
    """Holds one process with torch imported, from which each run is forked."""

    def __init__(self, on_disk: Sources, python: str, device: str, horizon: Horizon, timeout: float) -> None:
        self.on_disk = on_disk
        self.python = python
        self.device = device
        self.horizon = horizon
        self.timeout = timeout
        self.variables = environment.variables(python, device)

        self.torch = ""  # its version, once the server is ready
        self.has_cuda = False
        self.count = 0  # of the runs so far
        self.is_running = False

    def __enter__(self) -> Self:
        self.scratch = Path(tempfile.mkdtemp(prefix="safegrad-")).resolve()
        with (self.scratch / "server.log").open("wb") as log:
            self.server = subprocess.Popen(
                [self.python, "-c", SERVE, self.scratch],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                env=self.variables,
                text=True,
                start_new_session=True,
            )
        return self

    def __exit__(self, *_: object) -> None:
        # With a run under way, the server ends it once stdin closes.
        if not self.is_running:
            self.server.kill()
        self.server.communicate()
        shutil.rmtree(self.scratch, ignore_errors=True)

    def _answer(self) -> dict[str, Any]:
        answer = self._next_message()
        if answer and "error" not in answer:
            return answer
        cause = answer.get("error") or _last_line(self.scratch / "server.log") or "it exited"
        problem = f"{self.python} cannot run PyTorch programs ({cause})"
        raise InputError(f"{problem}; choose one with --python")

    def _next_message(self) -> dict[str, Any]:
        """Empty if the server has exited."""
        for line in self.server.stdout or ():
            # The environment's own start-up files may print.
            if line.startswith('{"'):
                return json.loads(line)
        return {}

    def wait_until_ready(self) -> None:
        if self.torch:
            return
        greeting = self._answer()
        if self.device == "cuda" and not greeting["cuda"]:
            installed = f"torch {greeting['torch']} in {self.python}"
            raise InputError(f"--device cuda: {installed} sees no CUDA device")
        self.torch = greeting["torch"]
        self.has_cuda = greeting["cuda"]

    def run(self, program: Program, sources: Sources, setup: Setup) -> Run:
        self.wait_until_ready()
        self.count += 1
        folder = self.scratch / f"run-{self.count}"
        for name in ("records", "tmp"):
            (folder / name).mkdir(parents=True)
        plan = self._plan(program, sources, setup, folder)
        (folder / "plan").write_text(json.dumps(plan), encoding="utf-8")

        started = time.monotonic()
        code = self._execute(program, folder)
        seconds = time.monotonic() - started

        records = _read_records(folder / "records")
        run = Run(records, code, _tail(folder / "log"), self.timeout, program.cuda_on_cpu, seconds)
        if logger.isEnabledFor(logging.DEBUG):
            self._log_run(program, sources, setup, run)
            self._log_output(folder / "log")
        shutil.rmtree(folder, ignore_errors=True)
        return run

    def _plan(self, program: Program, sources: Sources, setup: Setup, folder: Path) -> Plan:
        # A notebook's file is JSON, so even an unchanged one runs from its text.
        notebooks = [file for file in sources.values() if isinstance(file, Notebook)]
        overlaid = [*changed_files(self.on_disk, sources), *notebooks]
        return Plan(
            folder=str(folder / "records"),
            files=[str(path) for path in sources],
            overlay={str(file.path): file.text for file in overlaid},
            layered={str(path): contents and str(contents) for path, contents in program.layered},
            scratch=str(folder),
            writable=[str(folder), *environment.shared_folders(self.variables, program.folder)],
            steps=setup.horizon.steps,
            seconds=setup.horizon.seconds,
            is_tentative=setup.is_tentative,
            cuda_on_cpu=program.cuda_on_cpu,
            aids=sorted(setup.aids),
            constants=sorted(setup.constants),
            intended=sorted(program.intended),
            jitter=setup.jitter,
            nudge=setup.planned_nudge(),
        )

    def _execute(self, program: Program, folder: Path) -> int | None:
        command = list(program.command)
        if environment.is_python(command[0]):
            command[0] = self.python
        search_path = self.variables["PATH"]
        request = {
            "folder": str(program.folder),
            "records": str(folder / "records"),
            "timeout": self.timeout,
            "log": str(folder / "log"),
            "environment": {
                PLAN_VARIABLE: str(folder / "plan"),
                "TMPDIR": str(folder / "tmp"),
                "SAFEGRAD_CUDA": "1" if self.has_cuda else "",
            },
            "command": command,
            "arguments": environment.python_arguments(program.command, program.folder, search_path),
        }

        # An interrupt leaves this set, which tells `__exit__` that there is a run to end.
        self.is_running = True
        print(json.dumps(request), file=self.server.stdin, flush=True)
        code = self._answer()["code"]
        self.is_running = False
        return code

    def _log_run(self, program: Program, sources: Sources, setup: Setup, run: Run) -> None:
        is_patched = bool(changed_files(self.on_disk, sources) or program.layered)
        logger.debug(
            "run %d: `%s` (%s; %s sources) took %s in %.2f seconds, and %s",
            self.count,
            program,
            _manner(setup),
            "patched" if is_patched else "unpatched",
            plural(run.iterations, "step"),
            run.seconds,
            _ending(run),
        )

    def _log_output(self, log: Path) -> None:
        output = _tail(log, LOGGED_BYTES).rstrip()
        if not output:
            return
        heading = f"output of run {self.count}"
        if log.stat().st_size > LOGGED_BYTES:
            heading += f" (its last {LOGGED_BYTES} bytes)"
        logger.debug("%s:\n%s", heading, output)


def _manner(setup: Setup) -> str:
    """What tells one run of a program from the next."""
    manner = "aids: " + ", ".join(sorted(setup.aids)) if setup.aids else "plain run"
    if setup.jitter:
        manner += "; jittered"
    if setup.nudge:
        manner += "; nudged"
    if setup.is_repeat:
        manner += "; repeated"
    return manner


def _ending(run: Run) -> str:
    if not run.succeeded:
        return run.problem
    return "was cut short by safegrad" if run.stopped else "finished"


def _tail(path: Path, size: int = OUTPUT_BYTES) -> str:
    with contextlib.suppress(FileNotFoundError), path.open("rb") as stream:
        stream.seek(max(path.stat().st_size - size, 0))
        return stream.read().decode(errors="replace")
    return ""


def _last_line(path: Path) -> str:
    return _tail(path).strip().rpartition("\n")[2]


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
