"""The host under `safegrad run`, in each Python process of the user's command. It loads nothing heavy before torch.

The outermost process explains the crashes of them all as it ends, which puts that below every launcher's traceback.
"""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
import shutil
import subprocess
import sys
import tempfile
from typing import TYPE_CHECKING, Any

from ... import places
from ...interruptions import is_interruption
from ...patches import Patches, after_import
from ...protocol import IS_CERTAIN, LIVE_VARIABLE, Incident, LiveSettings
from ..exits import Exits

if TYPE_CHECKING:
    from .watch import LiveWatch

FOLDER_VARIABLE = "SAFEGRAD_INCIDENTS"
LONGEST_REPORT = 120  # seconds


class LiveProcess:
    def __init__(self, settings: LiveSettings) -> None:
        self.settings = settings
        self.watch: LiveWatch | None = None
        self.outermost = None if FOLDER_VARIABLE in os.environ else os.getpid()
        # It is made only if there is something to put in it.
        name = f"safegrad-run-{os.urandom(8).hex()}"
        self.folder = os.environ.setdefault(FOLDER_VARIABLE, os.path.join(tempfile.gettempdir(), name))
        # Python remembers that answer, and the program may yet set TMPDIR.
        tempfile.tempdir = None

    def start(self) -> None:
        patches = Patches()
        Exits(self._fail, self._finish).install(patches)
        after_import(patches, "torch", self._watch)

    def _watch(self, _: Any) -> None:
        with _said("watches nothing"):
            from .watch import LiveWatch

            places.project_folders.append(self.settings["root"])
            self.watch = LiveWatch(self._warn, self.settings["trace"])
            self.watch.start()

    def _warn(self, incident: Incident) -> None:
        code = None
        with _said("cannot word a warning"):
            if self._claim(incident, "warning"):
                code = self._report([self._with_files(incident)])
        if self.settings["stop"] and code == IS_CERTAIN and self.watch:
            self.watch = None
            # An exit lets the program's own `finally` and `atexit` run, and passes its `except Exception`.
            raise SystemExit("safegrad: stopped by --stop")

    def _claim(self, incident: Incident, suffix: str) -> str | None:
        """The path for an incident, unless another rank has had it first."""
        faults = [(fault["kind"], sorted(fault["stacks"].items())) for fault in incident["faults"]]
        failure = incident["failure"] and (incident["failure"]["kind"], incident["failure"]["stack"][:1])
        path = os.path.join(self.folder, f"{hashlib.sha256(repr(failure or faults).encode()).hexdigest()}.{suffix}")
        os.makedirs(self.folder, mode=0o700, exist_ok=True)
        with contextlib.suppress(FileExistsError), open(path, "x"):
            return path
        return None

    def _with_files(self, incident: Incident) -> dict[str, Any]:
        return {"incident": incident, "files": places.loaded_project_files()}

    def _fail(self, error: BaseException) -> None:
        if self.watch:
            self._keep(self.watch.crash(error))

    def _keep(self, incident: Incident | None) -> None:
        with _said("cannot explain this crash"):
            if incident and (path := self._claim(incident, "crash")):
                with open(path, "w", encoding="utf-8") as stream:
                    json.dump(self._with_files(incident), stream)

    def _finish(self) -> None:
        watch, self.watch = self.watch, None
        if watch:
            # A launcher such as Hydra prints the error itself, and exits.
            self._keep(watch.swallowed_crash())
            watch.stop()
        if self.outermost == os.getpid() and os.path.isdir(self.folder):
            with _said("cannot explain the crash"):
                self._report_crashes()
            shutil.rmtree(self.folder, ignore_errors=True)

    def _report_crashes(self) -> None:
        crashes = []
        for entry in sorted(os.scandir(self.folder), key=lambda entry: entry.stat().st_mtime):
            if entry.name.endswith(".crash") and entry.stat().st_size:
                with open(entry.path, encoding="utf-8") as stream:
                    crashes.append(json.load(stream))
        if crashes:
            self._report(crashes)

    def _report(self, reports: list[dict[str, Any]]) -> int:
        """safegrad's own interpreter does the wording, for this one may lack it."""
        for stream in (sys.stdout, sys.stderr):
            with contextlib.suppress(OSError, ValueError, AttributeError):
                stream.flush()
        text = json.dumps({"settings": self.settings, "reports": reports})
        variables = {name: value for name, value in os.environ.items() if name != LIVE_VARIABLE}
        variables["PYTHONPATH"] = self.settings["python_path"]
        command = [self.settings["python"], "-P", "-m", "safegrad.cli.reporter"]
        root = self.settings["root"]
        return subprocess.run(command, input=text.encode(), env=variables, cwd=root, timeout=LONGEST_REPORT).returncode


@contextlib.contextmanager
def _said(consequence: str) -> Any:
    try:
        yield
    except Exception as error:
        if is_interruption(error):
            raise
        print(f"safegrad itself failed, and {consequence}. {type(error).__name__}: {error}", file=sys.stderr)


def enter() -> None:
    with _said("watches nothing"):
        LiveProcess(json.loads(os.environ[LIVE_VARIABLE])).start()
