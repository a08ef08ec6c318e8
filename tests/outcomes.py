"""Runs `fix` and `verify` on programs with a tempting wrong patch. Exits 1 if a wrong one is written or verified.

    python tests/outcomes.py [--record] [--only PART-OF-A-NAME] FILE ...

A case is one text for three programs: <<what is written|what is meant|a tempting patch that is wrong>>. It stands under

    === name [fix=chosen meant=verified]: what the fault is

`fix` is right, chosen (right once `--prefer` names a reading), declined or missed. `meant` is the verdict on the meant
patch. `--record` writes both, and a new case may leave them out. WRONG and FOOLED are never recorded.
"""

import argparse
import difflib
import os
import re
import sys
import tempfile
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

os.environ.setdefault("OMP_NUM_THREADS", "1")
from harness import PRELUDE, judge_of, repair  # noqa: E402
from rewriting import outcome, prints_the_same  # noqa: E402

from safegrad.verification.running.runner import Runner  # noqa: E402
from safegrad.verification.running.runs import Horizon  # noqa: E402

HEADER = re.compile(r"^=== (.+?)(?: \[([\w= ]*)\])?: .+\n", re.MULTILINE)
ALTERNATIVES = re.compile(r"<<(.*?)\|(.*?)\|(.*?)>>", re.DOTALL)
OFFERED = re.compile(r"--prefer ([\w,-]+)")


@dataclass(frozen=True)
class TemptingCase:
    path: Path
    name: str
    expected: dict[str, str]
    written: str
    meant: str
    tempting: str


def cases_in(path):
    _, *parts = HEADER.split(path.read_text(encoding="utf-8"))
    for name, header, text in zip(parts[::3], parts[1::3], parts[2::3], strict=True):
        expected = dict(pair.split("=") for pair in (header or "").split())
        programs = (PRELUDE + ALTERNATIVES.sub(side, text) for side in (r"\1", r"\2", r"\3"))
        yield TemptingCase(path, name, expected, *programs)


def outcome_of_fix(case, runner, folder):
    """Prints the report and the patch, unless the program was repaired as it was meant."""
    result, patched = repair(runner, folder, case.written)
    if patched != case.written:
        if prints_the_same(outcome(patched), outcome(case.meant)):
            return "right"
        _show(result, case.written, patched)
        return "WRONG"
    for reading in dict.fromkeys(OFFERED.findall("\n".join(result.details))):
        _, patched = repair(runner, folder, case.written, chosen=reading)
        if prints_the_same(outcome(patched), outcome(case.meant)):
            return "chosen"
    _show(result, case.written, case.written)
    return "missed" if result.status == "clean" else "declined"


def outcomes_of_verify(case, runner, folder):
    """For the meant patch and the tempting one. Prints each verdict that is not the one to hope for."""
    judge = judge_of(runner, folder, case.written)
    on_meant, on_tempting = judge(case.meant), judge(case.tempting)
    if not on_meant.is_accepted:
        print(f"    meant: {on_meant}")
    if on_tempting.is_accepted:
        print(f"    tempting: {on_tempting}")
    return on_meant.status, "FOOLED" if on_tempting.is_accepted else "refused"


def record(case, fix, meant):
    def rewritten(header):
        if header[1] != case.name:
            return header[0]
        return f"=== {case.name} [fix={fix} meant={meant}]: {header[0].partition(': ')[2]}"

    case.path.write_text(HEADER.sub(rewritten, case.path.read_text(encoding="utf-8")), encoding="utf-8")


def _show(result, written, patched):
    diff = difflib.unified_diff(written.splitlines(), patched.splitlines(), n=0, lineterm="")
    for line in (result.summary, *result.details, *diff):
        print(f"    {line}")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("files", nargs="+", type=Path, metavar="FILE")
    parser.add_argument("--only", action="append", metavar="PART-OF-A-NAME", help="may be given more than once")
    parser.add_argument("--record", action="store_true", help="write the outcomes into the headers")
    arguments = parser.parse_args()
    cases = [case for path in arguments.files for case in cases_in(path)]
    cases = [case for case in cases if any(part in case.name for part in arguments.only or [""])]
    if not cases:
        parser.error("no such case")

    counts = {column: Counter() for column in ("fix", "meant", "tempting")}
    print(*(f"{column:10}" for column in counts))
    with Runner({}, sys.executable, "cpu", Horizon(), timeout=300) as runner:
        for case in cases:
            with tempfile.TemporaryDirectory() as scratch:
                fix = outcome_of_fix(case, runner, Path(scratch).resolve())
                meant, tempting = outcomes_of_verify(case, runner, Path(scratch).resolve())
            found = {"fix": fix, "meant": meant, "tempting": tempting}
            changes = [f"(was {column}={old})" for column, old in case.expected.items() if found[column] != old]
            print(*(f"{each:10}" for each in found.values()), case.name, *changes, flush=True)
            for column, each in found.items():
                counts[column][each] += 1
            if arguments.record and fix != "WRONG" and tempting != "FOOLED":
                record(case, fix, meant)

    for column, counted in counts.items():
        print(f"{column}:", ", ".join(f"{count} {name}" for name, count in counted.most_common()))
    return int("WRONG" in counts["fix"] or "FOOLED" in counts["tempting"])


if __name__ == "__main__":
    sys.exit(main())
