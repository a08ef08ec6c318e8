"""`safegrad verify`: the same judgement, for a patch that someone else wrote."""

import filecmp
import os
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from itertools import chain
from pathlib import Path

from ..source.changes import DiskState, refuse_changed
from ..source.discovery import load
from ..source.errors import InputError, Problems
from ..source.text import Sources, changed_files, shown
from ..source.walk import other_files
from ..source.writing import half_written
from ..verification.examination import Examination
from ..verification.judge import Judge, TooShort
from ..verification.readings.references import Reference
from ..verification.replaying import NotReplayed
from ..verification.running.runner import Runner
from ..verification.running.runs import Layered, Program
from ..verification.verdicts import Verdict
from .programs import revisions
from .programs.entry_points import EntryPoint, entry_points
from .programs.examine import examine_further, examined_judges, findings_of, start_runner, unrelated_problems
from .programs.starting import in_working_order, starts, with_notes
from .programs.unreadable import errors_and_notes
from .report import Report, Result, as_notes
from .search import log
from .settings import Progress, Settings
from .wording.all_clear import cut_short, not_replayed, without_fault
from .wording.explanation import assumption_lines, reading_lines

# No program reads these, so it is no surprise that a run does not.
DOCUMENTS = (".md", ".rst", ".adoc", ".diff", ".patch", ".orig")


@dataclass(frozen=True)
class Version:
    sources: Sources
    layered: Layered = ()  # its other files, where they differ from those on disk
    problems: Problems = field(default_factory=dict)  # its files that cannot be read, and that no patch touches


def verify(old: Path, new: Path, settings: Settings, progress: Progress) -> Report:
    """Both versions run in OLD's place. What git ignores, such as data, is OLD's for both."""
    before, old_problems = load([old], settings.exclusion)
    after, new_problems = load([new], (new.resolve(), settings.exclude))
    disk = DiskState(before, after)
    if old.is_dir() != new.is_dir():
        raise InputError("OLD and NEW must be two files or two folders")
    others = {}
    if old.is_dir():
        others = other_files(old.resolve(), new.resolve(), settings.exclude, new_problems)
    problems = _shared(old_problems, new_problems, old.resolve(), new.resolve())

    patched = _moved(after, new.resolve(), old.resolve())
    deleted = dict.fromkeys(before.keys() - patched.keys())
    new_version = Version(patched, (*others.items(), *deleted.items()))
    changed = [path for path, contents in others.items() if contents]
    return _judge(old, before, disk, Version(before, problems=problems), new_version, changed, settings, progress)


def verify_against(revision: str, path: Path, settings: Settings, progress: Progress) -> Report:
    """Judges the files under a path, as they are now, against what they were at a git revision."""
    after, problems = load([path], settings.exclusion)
    disk = DiskState(after)
    root = path.resolve()
    commit = revisions.commit_of(revision, root)
    for file, problem in problems.items():
        if file == root or not revisions.is_unchanged(commit, root, file):
            raise InputError(problem)
    before = revisions.sources_at(commit, root, after)
    if not before:
        raise InputError(f"{shown(root)} has no Python file at {revision}")

    with tempfile.TemporaryDirectory(prefix="safegrad-") as scratch:
        others = revisions.other_files_at(commit, root, Path(scratch)) if root.is_dir() else {}
        old_version = Version(before, tuple(others.items()), problems)
        changed = [file for file in others if file.exists()]
        return _judge(path, after, disk, old_version, Version(after), changed, settings, progress)


def _moved(sources: Sources, origin: Path, destination: Path) -> Sources:
    moved = {}
    for path, file in sources.items():
        new_path = destination / path.relative_to(origin)
        moved[new_path] = replace(file, path=new_path)
    return moved


def _shared(before: Problems, after: Problems, old: Path, new: Path) -> Problems:
    """The unreadable files that both versions have alike. Any other is a part of the patch, and so an error."""
    shared = {}
    others = dict(after)
    for path, problem in before.items():
        twin = new / path.relative_to(old)
        if path != old and twin in after and _are_alike(path, twin):
            shared[path] = problem
            del others[twin]
        else:
            others[path] = problem
    _refuse(list(others.values()))
    return shared


def _are_alike(first: Path, second: Path) -> bool:
    are_readable = os.access(first, os.R_OK) and os.access(second, os.R_OK)
    return are_readable and filecmp.cmp(first, second, shallow=False)


def _refuse(problems: list[str]) -> None:
    if problems:
        raise InputError("\n".join(problems))


def _judge(
    path: Path,
    on_disk: Sources,
    disk: DiskState,
    old: Version,
    new: Version,
    changed: list[Path],
    settings: Settings,
    progress: Progress,
) -> Report:
    """`changed` has the files, other than Python, that the new version changes or adds."""
    entries, notes = entry_points([path], old.sources, settings)
    if not entries:
        _refuse(list(old.problems.values()))
        advice = "name a command after `--`"
        raise InputError(f"no script in {shown(path.resolve())} reaches a backward; {advice}")
    entries = [_laid_over(entry, old.layered) for entry in entries]

    examined = []
    with disk, start_runner(on_disk, settings) as runner:
        # A patch that someone else wrote may fuse, split or reorder the weights.
        runner.is_by_value = True
        found, old_sources = starts(runner, entries, old.sources)
        to_run = [start.program for start in found]
        if changed_files(old.sources, old_sources):
            new = _in_working_order(runner, to_run, new)
        old = replace(old, sources=old_sources)

        try:
            judges = examined_judges(runner, to_run, old.sources, settings, progress)
        except NotReplayed as problem:
            return Report((replace(not_replayed(problem), program=str(to_run[0])),), old.sources, old.sources)
        errors, left_out = errors_and_notes(old.problems, [path], [judge.examination for judge in judges], settings)
        _refuse(errors)
        for judge in judges:
            judge.others = [other for other in judges if other is not judge]
            judge.layered = new.layered
            judge.must_be_opened = tuple(file for file in changed if file.suffix not in DOCUMENTS)
        for judge in judges:
            progress(f"running `{judge.examination.program}` with the patch")
            result = _far_enough_result(judge, old, new)
            examined.append((judge.examination, result))
    refuse_changed(disk.changed())
    notes += [*left_out, *as_notes(half_written(on_disk))]
    return Report((*with_notes(found, examined), *notes), old.sources, old.sources)


def _laid_over(entry: EntryPoint, layered: Layered) -> EntryPoint:
    return replace(entry, ways=tuple(replace(program, layered=layered) for program in entry.ways))


def _in_working_order(runner: Runner, to_run: list[Program], new: Version) -> Version:
    """For the new version of a notebook whose old version needs its execution counts."""
    sources = new.sources
    for program in to_run:
        sources, _ = in_working_order(runner, replace(program, layered=new.layered), sources)
    return replace(new, sources=sources)


def _far_enough_result(judge: Judge, old: Version, new: Version) -> Result:
    """Examines the old version again whenever the new one meets a fault past the end of the reference."""
    while True:
        try:
            return _result(judge, new.sources, has_other_changes=bool(old.layered or new.layered))
        except TooShort as later:
            judge.examination = examine_further(judge.examination, later.iteration)


def _result(judge: Judge, new: Sources, has_other_changes: bool) -> Result:
    examination = judge.examination
    if not examination.has_fault and not examination.is_clean:
        return without_fault(examination)
    found = findings_of(examination) if examination.has_fault else []
    verdict = judge.verdict_on_the_whole(new)

    details = []
    if not has_other_changes and not changed_files(examination.sources, new):
        details.append("the two versions are the same")
    if verdict.obligation == "no rival":
        details += _rival_lines(examination, verdict)
    if verdict.is_accepted:
        reference = _reference_of(verdict, examination)
        details += assumption_lines(verdict)
        details += cut_short(reference.completed().run)
        details += [f"either version {problem}" for problem in unrelated_problems(examination)]
    return Result(verdict.status, str(verdict), tuple(found), tuple(details), verdict=verdict)


def _rival_lines(examination: Examination, verdict: Verdict) -> Iterator[str]:
    if verdict.awaits_choice:
        yield f"if that is what you meant, --prefer {verdict.reference} accepts the patch"
    log.readings(examination.further_references)
    yield from reading_lines([*examination.references, *examination.further_references])


def _reference_of(verdict: Verdict, examination: Examination) -> Reference:
    """Any other goes as far as the first plausible one."""
    named = (reference for reference in examination.references if reference.name == verdict.reference)
    plausible = (reference for reference in examination.references if reference.flaw is None)
    return next(chain(named, plausible, examination.references))
