"""Reads what a run has noted about its isolation: see `probe/isolation/notes.py`."""

import os
from dataclasses import replace
from pathlib import Path

from ...probe.protocol import NOTES, Failure, Note, Record
from . import logs
from .runs import Refusals, Run

LAST_COMMAND = "its upload"


def refusals(folder: Path, is_monitored: bool) -> Refusals:
    return Refusals(
        writes=_texts(folder, "write"),
        connections=_texts(folder, "connection"),
        lookups=_texts(folder, "lookup"),
        programs=_texts(folder, "program"),
        denials=() if is_monitored else logs.denials(folder / "log"),
        ends=_texts(folder, "end"),
    )


def updated_files(folder: Path) -> frozenset[str]:
    """Those that the run read in place and then wrote to, or may have."""
    if written := _texts(folder, "updated"):
        return frozenset(written)
    unwatched = _texts(folder, "unwatched")
    return frozenset(unwatched if unwatched and logs.shows_failed_update(folder / "log") else ())


def despite_refused_upload(run: Run, folder: Path) -> Run:
    """A program that has trained, and fails only for a refused connection, counts as having ended there."""
    if run.succeeded or run.code is None or run.crashed:
        return run
    ends = run.refusals.ends
    if not ends and _was_refused_after_training(run, folder):
        ends = (LAST_COMMAND,)
    failures = [failure for record in run.records.values() for failure in record["failures"]]
    if not ends or not all(map(_follows_from_refusal, failures)):
        return run
    records: dict[str, Record] = {}
    for process, record in run.records.items():
        records[process] = {**record, "failure": None, "failures": []}
    return replace(run, records=records, code=0, refusals=replace(run.refusals, ends=ends))


def _was_refused_after_training(run: Run, folder: Path) -> bool:
    """As in `python train.py && curl ...`, where each process that trained has ended well before."""
    trained = [record for record in run.records.values() if record["backwards"]]
    if not trained or any(record["failure"] for record in trained):
        return False
    refused = [*_links(folder, "connection"), *_links(folder, "lookup")]
    finished = _links(folder, "trained")
    return bool(refused and finished) and _latest(refused) > _latest(finished)


def _follows_from_refusal(failure: Failure) -> bool:
    """The other ranks lose their peer, and a script that only uploads fails as the program would have."""
    return failure["origin"] in ("launcher", "peer") or "connection refused" in failure["message"].lower()


def _latest(links: list[Path]) -> int:
    return max(link.lstat().st_mtime_ns for link in links)


def _links(folder: Path, kind: Note) -> list[Path]:
    notes = folder / NOTES / kind
    return list(notes.iterdir()) if notes.is_dir() else []


def _texts(folder: Path, kind: Note) -> tuple[str, ...]:
    return tuple(sorted(map(os.readlink, _links(folder, kind))))
