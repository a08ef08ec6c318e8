"""How well a crash is explained where it happens, with no second run: over the crashing repair cases of the tests.

A case counts if the first finding has the expected rule, and the report names a line that the meant program changes.
Most faults have several cures, so it also counts if the judge accepts the edit that the report shows.

safegrad is tuned to these cases. Nearly all crash within three steps, so a run with no tracing stands for a late crash.
"""

import contextlib
import difflib
import io
import os
import re
import runpy
import sys
import tempfile
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial
from multiprocessing import get_context
from pathlib import Path
from typing import NamedTuple

os.environ.setdefault("OMP_NUM_THREADS", "1")
sys.path.insert(0, str(Path(__file__).resolve().parent.parent / "tests"))
import torch._dynamo  # noqa: E402, F401
from harness import PRELUDE, judge_of, repairs  # noqa: E402
from rewriting import PRETRAINING  # noqa: E402

from safegrad.cli.output.terminal import plain_text  # noqa: E402
from safegrad.cli.reporter import incident_lines  # noqa: E402
from safegrad.explain.incidents import explained
from safegrad.probe import places  # noqa: E402
from safegrad.probe.hosts.live.watch import LiveWatch  # noqa: E402
from safegrad.repair.settings import Settings  # noqa: E402
from safegrad.source.discovery import load  # noqa: E402
from safegrad.verification.running.runner import Runner  # noqa: E402
from safegrad.verification.running.runs import Horizon  # noqa: E402

# Past the steps that are always traced.
WARM_UP = PRETRAINING.replace("randn(7,", "randn(60,")


class Untraced(LiveWatch):
    """Meets every crash as it would one that comes hours after the last traced step."""

    def start(self) -> None:
        self.schedule.begin = lambda steps: None
        super().start()


MODES = {
    "default": (LiveWatch, ""),
    "warm-up": (LiveWatch, WARM_UP),
    "untraced": (Untraced, ""),
    "trace": (partial(LiveWatch, traces_all=True), WARM_UP),
}
Watch = Callable[..., LiveWatch]


class Told(NamedTuple):
    code: str = ""
    named: frozenset[tuple[str, int]] = frozenset()  # each file and line
    report: str = ""
    edited: str | None = None  # `main.py`, with the edit that is shown


def changed_lines(before: str, after: str) -> set[int]:
    """New lines count as a change to those on either side."""
    matcher = difflib.SequenceMatcher(None, before.splitlines(), after.splitlines(), autojunk=False)
    lines: set[int] = set()
    for kind, start, end, _, _ in matcher.get_opcodes():
        if kind != "equal":
            lines.update(range(start + 1, end + 1) or (start, start + 1))
    return lines


def explanation_of(folder: Path, kind: Watch) -> Told | None:
    """None if `main.py` does not crash."""
    os.chdir(folder)
    sys.path.insert(0, str(folder))
    sys.argv = ["main.py"]
    places.project_folders.append(str(folder))
    watch = kind(lambda _: None)
    watch.start()
    try:
        with contextlib.redirect_stdout(io.StringIO()), warnings.catch_warnings(action="ignore"):
            runpy.run_path(str(folder / "main.py"), run_name="__main__")
        return None
    except Exception as error:
        incident = watch.crash(error)
    sources, _ = load([folder])
    explanation = incident and explained(incident, sources, Settings())
    if not explanation:
        return Told()
    report = plain_text(incident_lines(explanation))
    named = {(name, int(line)) for name, line in re.findall(r"(\w+\.py):(\d+)", report)}
    patched = explanation.suggestion.patched if explanation.suggestion else {}
    for path, file in patched.items():
        named |= {(path.name, line) for line in changed_lines(sources[path].text, file.text)}
    edited = patched.get(folder / "main.py")
    return Told(explanation.findings[0].code, frozenset(named), report, edited and edited.text)


def in_a_fork(folder: Path, kind: Watch) -> Told | None:
    with get_context("fork").Pool(1) as pool:
        return pool.apply(explanation_of, (folder, kind))


def outcomes(runner: Runner, kind: Watch, before: str) -> Iterator[str]:
    for [case], *_ in repairs():
        # Ranks import their program from a file, and so cannot start from a fork.
        if "multiprocessing" in case.written:
            continue
        written, meant = (text.replace(PRELUDE, PRELUDE + before) for text in (case.written, case.meant))
        with tempfile.TemporaryDirectory() as scratch:
            Path(scratch, "main.py").write_text(written)
            folder = Path(scratch).resolve()
            told = in_a_fork(folder, kind)
            if told is None:
                continue
            outcome = "meant line" if told.code == case.expected else "wrong rule"
            lines = changed_lines(written, meant)
            if outcome == "meant line" and told.named.isdisjoint(("main.py", line) for line in lines):
                is_cured = told.edited and judge_of(runner, folder, written)(told.edited).is_accepted
                outcome = "verified edit" if is_cured else "no line"
        if outcome in ("wrong rule", "no line") and "--verbose" in sys.argv:
            print(f"{outcome}: {case.name} ({case.expected}, lines {sorted(lines)})\n{told.report}\n")
        yield outcome


if __name__ == "__main__":
    with Runner({}, sys.executable, "cpu", Horizon(steps=200), timeout=300) as runner:
        for mode in [name for name in MODES if name in sys.argv] or MODES:
            counts = Counter(outcomes(runner, *MODES[mode]))
            share = (counts["meant line"] + counts["verified edit"]) / counts.total()
            print(f"{mode}: {share:.1%} of {counts.total()} crashes explained, {dict(counts)}", flush=True)
