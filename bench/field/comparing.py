"""Pairs of configurations for `safegrad compare`: their labels, and the judging of its reports.

A pair is one file, which runs as train.py. Its label is the table `tool.pair` of its inline script metadata, with the
fields of `Pair`. A pair with a `step` is different, and any other is the same. The lines that cause a difference, or at
which it first takes effect, end in the comment `# mistake`. All pairs are model-written and model-labelled.
"""

import collections
import dataclasses
import json
import shlex
import statistics
import subprocess
import sys
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from programs import ENVIRONMENT, REPORTS, Program, interpreter, is_chosen, metadata, project, record_if_first

MARK = "# mistake"
EXIT_CODES = {"same": 0, "different": 1, "unknown": 2}


@dataclass(frozen=True)
class Pair:
    program: Program
    commands: list[str]  # two, or one with `without`
    without: str | None = None
    before: str | None = None  # runs first in the same folder, to make a checkpoint
    step: int | None = None  # the first that differs, from 1, by each optimizer's own count in the unbroken run
    cause: str | None = None
    places: dict[str, list[int]] = field(default_factory=dict)  # by the end of a file's path, the offending lines
    tolerance: float = 1e-9  # of the check of the label in float64, which a library's own casts may loosen

    @property
    def verdict(self) -> str:
        return "same" if self.step is None else "different"

    def words(self, command: str) -> list[str]:
        """`python` and `torchrun` are those of the pair's environment."""
        executable, *arguments = shlex.split(command)
        python = interpreter(self.program)
        return [str(python if executable == "python" else python.with_name(executable)), *arguments]


@dataclass(frozen=True)
class Row:
    """A verdict in capitals is wrong. In a BROKEN pair the command `before` fails, and safegrad is not run."""

    pair: str
    label: str
    verdict: str
    step: str = ""  # "right", or the step that was reported
    named: str = ""  # "line", "cause", "both", "elsewhere" or "nothing"
    seconds: float = 0.0


def load_pair(path: Path) -> Pair:
    header = metadata(path)
    label = header["tool"]["pair"]
    if marked := [row for row, line in enumerate(path.read_text().splitlines(), 1) if line.endswith(MARK)]:
        label.setdefault("places", {})["train.py"] = marked
    return Pair(Program(path.resolve(), tuple(header["dependencies"]), batch=0, fault=None), **label)


def chosen_pairs(folder: Path, patterns: list[str]) -> list[Pair]:
    return [pair for pair in map(load_pair, sorted(folder.glob("*.py"))) if is_chosen(pair.program, patterns)]


def _execute(folder: Path, command: list[str]) -> subprocess.CompletedProcess[str]:
    return subprocess.run(
        command, cwd=folder, env=ENVIRONMENT, capture_output=True, text=True, stdin=subprocess.DEVNULL
    )


def _named(pair: Pair, difference: dict[str, Any]) -> str:
    line = any(
        named["filename"].endswith(f"/{file}") and named["location"]["row"] in rows
        for named in difference["lines"]
        for file, rows in pair.places.items()
    )
    if pair.cause is not None and difference["cause"] == pair.cause:
        return "both" if line else "cause"
    if line:
        return "line"
    return "elsewhere" if difference["lines"] or difference["cause"] else "nothing"


def judge(pair: Pair, code: int, output: str) -> tuple[str, str, str]:
    """The verdict, the step and the naming of a row."""
    try:
        report = json.loads(output)
    except json.JSONDecodeError:
        return "ERROR", "", ""
    verdict, difference = report["verdict"], report["difference"]
    if code != EXIT_CODES.get(verdict):
        return "ERROR", "", ""
    if verdict != pair.verdict:
        return {"same": "MISSED", "different": "ALARM", "unknown": "UNKNOWN"}[verdict], "", ""
    if verdict == "same":
        return "right", "", ""
    return "right", "right" if difference["step"] == pair.step else str(difference["step"]), _named(pair, difference)


def measure_pair(pair: Pair) -> Row:
    name = pair.program.name
    options = ["--without", pair.without] if pair.without else []
    arguments = ["compare", "--output-format", "json", *options, *(shlex.join(pair.words(c)) for c in pair.commands)]
    report = REPORTS / f"{name}.txt"
    with project(pair.program) as folder:
        if pair.before and (prepared := _execute(folder, pair.words(pair.before))).returncode:
            report.write_text(f"$ {pair.before}\n{prepared.stdout}{prepared.stderr}")
            return Row(name, pair.verdict, "BROKEN")
        start = time.perf_counter()
        done = _execute(folder, [sys.executable, "-m", "safegrad", *arguments])
        seconds = round(time.perf_counter() - start, 1)
    report.write_text(f"$ safegrad {shlex.join(arguments)}\n{done.stdout}{done.stderr}")
    return Row(name, pair.verdict, *judge(pair, done.returncode, done.stdout), seconds)


def measure_pairs(pairs: list[Pair], first_results: Path) -> bool:
    """Prints a table, and returns whether any verdict is wrong."""
    REPORTS.mkdir(parents=True, exist_ok=True)
    layout = "{:36} {:10} {:8} {:6} {:10} {:>7}"
    print(layout.format(*(column.name for column in dataclasses.fields(Row))))
    rows = []
    for pair in pairs:
        row = measure_pair(pair)
        if row.verdict != "BROKEN":
            record_if_first(first_results, dataclasses.astuple(row))
        print(layout.format(*dataclasses.astuple(row)), flush=True)
        rows.append(row)
    for label in dict.fromkeys(row.label for row in rows):
        print(f"{label}:", dict(collections.Counter(row.verdict for row in rows if row.label == label)))
    if found := [row for row in rows if row.step]:
        print(f"the step is right in {sum(row.step == 'right' for row in found)} of {len(found)} differences found")
        print("named:", dict(collections.Counter(row.named for row in found)))
    seconds = [row.seconds for row in rows]
    print(f"compare takes a median of {statistics.median(seconds):.1f} s, and at most {max(seconds)} s")
    print(f"safegrad's reports are in {REPORTS}")
    return any(row.verdict.isupper() for row in rows)
