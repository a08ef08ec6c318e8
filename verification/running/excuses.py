"""Failures that have nothing to do with training, such as a broken last cell or an unrelated red test.

Both versions of a program have them, so they say nothing about a patch. A run that has no other counts as a success.
"""

from dataclasses import replace
from pathlib import Path

from ...probe.protocol import OUR_ORIGINS, Failure, Record
from ...probe.vocabulary import OTHER
from ...source.text import Sources
from .runs import Run

# The exception's type, and the text of the project's lines that it passed through. A patch elsewhere changes neither.
Excuse = tuple[str, ...]


def excuse_for(failure: Failure, sources: Sources) -> Excuse:
    texts = []
    for name, line, *_ in failure["stack"]:
        file = sources.get(Path(name))
        if file is not None:
            texts += [text.strip() for text in file.lines[line - 1 : line]]
    kind, _, _ = failure["message"].partition(":")
    return (kind, *texts)


def unrelated_failures(run: Run, sources: Sources) -> frozenset[Excuse]:
    """Those of an observed run that got past a fault."""
    if not run.faults:
        return frozenset()
    failures = (failure for record in run.records.values() for failure in record["failures"])
    return frozenset(excuse_for(failure, sources) for failure in failures if _is_unrelated(failure, run, sources))


def _is_unrelated(failure: Failure, run: Run, sources: Sources) -> bool:
    """An error in code that trains, as from carried state of the wrong shape, may speak against the reading."""
    if failure["kind"] != OTHER or failure["in_compiler"] or failure["origin"] in OUR_ORIGINS:
        return False
    for name, line, *_ in failure["stack"]:
        if Path(name) in sources:
            return line not in run.differentiated(Path(name))
    return False


def excusing(run: Run, excuses: frozenset[Excuse], sources: Sources) -> Run:
    excused: list[Failure] = []
    records: dict[str, Record] = {}
    for process, record in run.records.items():
        others = [each for each in record["failures"] if excuse_for(each, sources) not in excuses]
        excused += [each for each in record["failures"] if each not in others]
        records[process] = {**record, "failures": others, "failure": next(iter(others), None)}

    has_exited = run.code is not None and not run.crashed
    if not excused or not has_exited:
        return run
    forgiven = replace(run, records=records, excused=tuple(excused))
    return forgiven if forgiven.failure else replace(forgiven, code=0)
