"""`safegrad verify`: the same judgement, for a patch that someone else wrote."""

import subprocess
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path

from ..faults.diagnosis import findings
from ..source.discovery import SUFFIXES, decode, load
from ..source.errors import InputError
from ..source.text import Sources, changed_files, shown
from ..source.versions import other_files
from ..verification.judge import Judge, TooShort
from ..verification.running.runs import Layered
from .all_clear import cut_short, without_fault
from .examine import announced, examine, programs, start_runner
from .explanation import other_sound_readings, reading_lines
from .report import Report, Result
from .settings import Progress, Settings

# No program reads these, so it is no surprise that a run does not.
DOCUMENTS = (".md", ".rst", ".adoc", ".diff", ".patch", ".orig")


@dataclass(frozen=True)
class Version:
    sources: Sources
    layered: Layered = ()


def verify(old: Path, new: Path, settings: Settings, progress: Progress) -> Report:
    """Both versions run in OLD's place. What git ignores, such as data, is OLD's for both."""
    (before, old_problems), (after, new_problems) = (
        load([old], settings.exclusion),
        load([new], (new.resolve(), settings.exclude)),
    )
    if old.is_dir() != new.is_dir():
        raise InputError("OLD and NEW must be two files or two folders")
    others = other_files(old.resolve(), new.resolve(), settings.exclude, new_problems) if old.is_dir() else {}
    _refuse(old_problems + new_problems)
    moved = (replace(file, path=old.resolve() / path.relative_to(new.resolve())) for path, file in after.items())
    patched = {file.path: file for file in moved}
    lacking = dict.fromkeys(before.keys() - patched.keys())
    changed = [path for path, contents in others.items() if contents]
    versions = Version(before), Version(patched, (*others.items(), *lacking.items()))
    return _judge(old, before, *versions, changed, settings, progress)


def verify_against(revision: str, path: Path, settings: Settings, progress: Progress) -> Report:
    """Judges the files under a path, as they are now, against what they were at a git revision."""
    after, problems = load([path], settings.exclusion)
    _refuse(problems)
    root = path.resolve()
    folder = root if root.is_dir() else root.parent
    commit = _git(folder, "rev-parse", "--verify", "--end-of-options", f"{revision}^{{commit}}").decode().strip()
    names = _git(folder, "ls-tree", "-r", "-z", "--name-only", commit, "--", "." if root.is_dir() else root.name)
    before = {}
    for name in (entry.decode(errors="surrogateescape") for entry in names.split(b"\0")):
        file = folder / name
        if file in after or (file.suffix in SUFFIXES and not file.exists()):
            before[file] = decode(file, _git(folder, "cat-file", "--filters", f"{commit}:./{name}"))
    if not before:
        raise InputError(f"{shown(root)} has no Python file at {revision}")
    with tempfile.TemporaryDirectory(prefix="safegrad-") as scratch:
        others = _other_files_at(commit, root, Path(scratch)) if root.is_dir() else {}
        changed = [file for file in others if file.exists()]
        return _judge(path, after, Version(before, tuple(others.items())), Version(after), changed, settings, progress)


def _other_files_at(commit: str, folder: Path, scratch: Path) -> dict[Path, Path | None]:
    """The tracked files, other than Python, that have changed since: a copy of each as it was, or None if it is new."""
    listing = _git(folder, "diff", "--name-status", "--no-renames", "--relative", "-z", commit, "--", ".")
    fields = listing.decode(errors="surrogateescape").split("\0")
    found: dict[Path, Path | None] = {}
    for status, name in zip(fields[::2], fields[1::2], strict=False):
        file = folder / name
        if file.suffix in SUFFIXES or file.is_dir() or file.is_symlink() or file.name.startswith("."):
            continue
        found[file] = None
        if status != "A":
            copy = found[file] = scratch / str(len(found))
            copy.write_bytes(_git(folder, "cat-file", "--filters", f"{commit}:./{name}"))
    return found


def _git(folder: Path, *arguments: str) -> bytes:
    try:
        return subprocess.run(
            ["git", "--literal-pathspecs", *arguments], cwd=folder, capture_output=True, check=True
        ).stdout
    except FileNotFoundError:
        raise InputError("--against needs git") from None
    except subprocess.CalledProcessError as error:
        raise InputError(f"git cannot read that revision: {error.stderr.decode(errors='replace').strip()}") from None


def _refuse(problems: list[str]) -> None:
    if problems:
        raise InputError("\n".join(problems))


def _judge(
    path: Path,
    on_disk: Sources,
    old: Version,
    new: Version,
    changed: list[Path],
    settings: Settings,
    progress: Progress,
) -> Report:
    """`changed` has the files, other than Python, that the new version changes or adds."""
    to_run = [replace(program, layered=old.layered) for program in programs([path], old.sources, settings)]
    if not to_run:
        raise InputError(f"no script in {shown(path.resolve())} reaches a backward; name a command after `--`")
    results = []
    with start_runner(on_disk, settings) as runner:
        runner.wait_until_ready()
        judges = [Judge(examine(runner, announced(each, progress), old.sources), settings.chosen) for each in to_run]
        for judge in judges:
            judge.others = [other for other in judges if other is not judge]
            judge.layered = new.layered
            judge.must_be_opened = tuple(file for file in changed if file.suffix not in DOCUMENTS)
        for judge in judges:
            program, result = judge.examination.program, None
            progress(f"running `{program}` with the patch")
            while result is None:
                try:
                    result = _result(judge, new.sources, bool(old.layered or new.layered))
                except TooShort as later:
                    judge.examination = examine(runner, program, old.sources, later.iteration)
            results.append(result)
    return Report(tuple(results), old.sources, old.sources)


def _result(judge: Judge, new: Sources, has_other_changes: bool) -> Result:
    examination = judge.examination
    if not examination.has_fault and not examination.is_clean:
        return without_fault(examination, is_given=True)
    found = findings(examination.sources, examination.aided, examination.plain) if examination.has_fault else []
    verdict = judge.verdict(new)
    details = [] if has_other_changes or changed_files(examination.sources, new) else ["the two versions are the same"]
    if verdict.obligation == "no rival":
        if verdict.awaits_choice:
            details.append(f"the patch follows the reading that --prefer {verdict.reference} names")
        details += reading_lines([*examination.references, *examination.mixed_references])
    if verdict.is_accepted:
        known = [*examination.references, *(examination.mixed_references if "," in str(verdict.reference) else ())]
        used = (reference for reference in known if reference.name == verdict.reference)
        reference = next(used, examination.references[0])
        details += cut_short(reference.completed().run)
        details += other_sound_readings(reference, examination.references)
    return Result(verdict.status, str(verdict), tuple(found), tuple(details), verdict=verdict)
