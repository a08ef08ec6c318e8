"""Runs a program under the probe, with patched sources laid over the project."""

import contextlib
import json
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
from . import environment
from .runs import Horizon, Program, Run, Setup

OUTPUT_BYTES = 4000
SERVE = "import sys; from safegrad_probe.probe.hosts.server import serve; serve(sys.argv[1])"


class Runner:
    """Holds one process with torch imported, from which each run is forked."""

    def __init__(self, on_disk: Sources, python: str, device: str, horizon: Horizon, timeout: float) -> None:
        self.on_disk, self.device, self.horizon, self.timeout = on_disk, device, horizon, timeout
        self.python, self.variables = python, environment.variables(python, device)
        self.torch, self.has_cuda = "", False
        self.count, self.is_running = 0, False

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
        # The environment's own start-up files may print.
        answer = json.loads(next((line for line in self.server.stdout or () if line.startswith('{"')), "{}"))
        if not answer or "error" in answer:
            cause = answer.get("error") or _tail(self.scratch / "server.log").strip().rpartition("\n")[2] or "it exited"
            raise InputError(f"{self.python} cannot run PyTorch programs ({cause}); choose one with --python")
        return answer

    def wait_until_ready(self) -> None:
        if not self.torch:
            greeting = self._answer()
            if self.device == "cuda" and not greeting["cuda"]:
                raise InputError(f"--device cuda: torch {greeting['torch']} in {self.python} sees no CUDA device")
            self.torch, self.has_cuda = greeting["torch"], greeting["cuda"]

    def run(self, program: Program, sources: Sources, setup: Setup) -> Run:
        self.wait_until_ready()
        self.count += 1
        folder = self.scratch / f"run-{self.count}"
        for name in ("records", "tmp"):
            (folder / name).mkdir(parents=True)
        notebooks = [file for file in sources.values() if isinstance(file, Notebook)]
        plan = Plan(
            folder=str(folder / "records"),
            files=[str(path) for path in sources],
            overlay={str(file.path): file.text for file in [*changed_files(self.on_disk, sources), *notebooks]},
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
        (folder / "plan").write_text(json.dumps(plan), encoding="utf-8")
        started = time.monotonic()
        code = self._execute(program, folder)
        seconds = time.monotonic() - started
        records = _read_records(folder / "records")
        run = Run(records, code, _tail(folder / "log"), self.timeout, program.cuda_on_cpu, seconds)
        shutil.rmtree(folder, ignore_errors=True)
        return run

    def _execute(self, program: Program, folder: Path) -> int | None:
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
            "command": [self.python, *program.command[1:]]
            if environment.is_python(program.command[0])
            else program.command,
            "arguments": environment.python_arguments(program.command, program.folder, self.variables["PATH"]),
        }
        self.is_running = True
        print(json.dumps(request), file=self.server.stdin, flush=True)
        code, self.is_running = self._answer()["code"], False
        return code


def _tail(path: Path) -> str:
    with contextlib.suppress(FileNotFoundError), path.open("rb") as stream:
        stream.seek(max(path.stat().st_size - OUTPUT_BYTES, 0))
        return stream.read().decode(errors="replace")
    return ""


def _read_records(folder: Path) -> dict[str, Record]:
    """Records by process, in the order in which the processes started."""
    records: dict[str, Record] = {}
    for path in sorted(folder.glob("*.json")):
        record: Record = json.loads(path.read_text(encoding="utf-8"))
        name = record["process"] if record["backwards"] or record["steps"] else "helper"
        taken = sum(key.partition(" #")[0] == name for key in records)
        records[f"{name} #{taken + 1}" if taken else name] = record
    return records
