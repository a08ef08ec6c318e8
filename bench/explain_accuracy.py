"""Measures `safegrad explain` on the programs in tests/cases/*/repaired.txt that crash.

Each program runs once, in a fork of this process. `--misses` also lists the cases that are explained wrongly.

A line counts as named if the case's right program replaces or removes it, or adds a line beside it. The cases are short
programs of one file, and the guesses were developed with them in view, so expect less of a large project.
"""

import difflib
import io
import os
import runpy
import sys
import tempfile
import traceback
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import torch

from safegrad.explain.logs.explanation import explain
from safegrad.explain.logs.reading import read_log

sys.path.insert(0, str(Path(__file__).resolve().parent.parent / "tests"))
import harness  # noqa: E402

COLUMNS = (
    "Family",
    "Crashes",
    "Rule right",
    "Rule wrong, and not called a guess",
    "Line named",
    "Line named by the traceback alone",
    "Lines named, on average",
)


@dataclass(frozen=True)
class Score:
    case: harness.Case
    code: str  # empty if nothing was explained
    is_sure: bool
    named: frozenset[int]
    named_by_log: frozenset[int]
    changed: frozenset[int]

    @property
    def is_right(self) -> bool:
        return self.code == self.case.expected


def crash_log(script: Path) -> bytes | None:
    """What the program prints, or None if it raises nothing."""
    log = script.with_suffix(".log")
    sys.stdout.flush()
    child = os.fork()
    if child == 0:
        os.chdir(script.parent)
        with log.open("wb") as output:
            os.dup2(output.fileno(), 1)
            os.dup2(output.fileno(), 2)
        try:
            runpy.run_path(str(script), run_name="__main__")
        except BaseException:
            traceback.print_exc()
            os._exit(1)
        os._exit(0)
    _, status = os.waitpid(child, 0)
    return log.read_bytes() if status else None


def changed_lines(case: harness.Case) -> Iterator[int]:
    """The written lines that the meant program replaces or drops. If it only adds lines, their two neighbours."""
    matcher = difflib.SequenceMatcher(None, case.written.splitlines(), case.meant.splitlines(), autojunk=False)
    edits = [(start, end) for tag, start, end, _, _ in matcher.get_opcodes() if tag != "equal"]
    only_adds = all(start == end for start, end in edits)
    for start, end in edits:
        yield from (start, start + 1) if only_adds else range(start + 1, end + 1)


def score(case: harness.Case, log: bytes, project: Path) -> Score:
    changed = frozenset(changed_lines(case))
    faults = explain(read_log(io.BytesIO(log), "the log"), project).faults
    if not faults:
        return Score(case, "", False, frozenset(), frozenset(), changed)
    fault = faults[0]
    lines = [(lead.basis, int(lead.place.rpartition(":")[2])) for lead in fault.leads if "main.py:" in lead.place]
    named = frozenset(line for _, line in lines)
    named_by_log = frozenset(line for basis, line in lines if basis == "log")
    return Score(case, fault.diagnosis.code, not fault.diagnosis.doubt, named, named_by_log, changed)


def scores_of(name: str) -> Iterator[Score]:
    for parameter in harness.cases(name):
        case = parameter.values[0]
        with tempfile.TemporaryDirectory() as folder:
            project = harness.write(Path(folder).resolve(), {"main.py": case.written})
            log = crash_log(project / "main.py")
            if log is not None:
                yield score(case, log, project)


def row(title: str, scores: list[Score]) -> str:
    cells = (
        title,
        len(scores),
        sum(each.is_right for each in scores),
        sum(each.is_sure and not each.is_right for each in scores),
        sum(bool(each.named & each.changed) for each in scores),
        sum(bool(each.named_by_log & each.changed) for each in scores),
        f"{sum(len(each.named) for each in scores) / len(scores):.1f}",
    )
    return f"| {' | '.join(map(str, cells))} |"


def main() -> None:
    # The first optimizer imports Dynamo, which the forks then share.
    torch.optim.SGD([torch.ones(1, requires_grad=True)])
    print(f"torch {torch.__version__}\n")
    print(f"| {' | '.join(COLUMNS)} |")
    print("|---|" + "---:|" * (len(COLUMNS) - 1))
    every = []
    for name in harness.REPAIRED:
        if scores := list(scores_of(name)):
            print(row(f"`{Path(name).parent}`", scores))
            every += scores
    print(row("All", every))

    if "--misses" in sys.argv:
        for each in every:
            if not each.is_right or not each.named & each.changed:
                said = f"{each.code or 'nothing'} at {sorted(each.named)}"
                print(f"{each.case.name}: {said}, for {each.case.expected} at {sorted(each.changed)}")


if __name__ == "__main__":
    main()
