"""Tells DistributedDataParallel what the graph is like, or makes checkpointing deliver each gradient once."""

from collections.abc import Iterator

from ...analysis.findings import Finding
from ...analysis.syntax import calls_in, is_true, keyword, syntax_of
from ...faults.ddp_use.rule import UNUSED
from ...source.text import Edit
from ..candidate import Candidate, Project
from ..editing.expressions import drop_keyword, set_keyword
from ..segments.not_reentrant import TITLE as NOT_REENTRANT

FIND_UNUSED = "find_unused_parameters"


def propose(finding: Finding, project: Project) -> Iterator[Candidate]:
    for syntax, call in project.calls(finding.stack("wrapped")[:1], ""):
        if finding.kind == UNUSED:
            yield Candidate("let it find the unused parameters", (set_keyword(syntax, call, FIND_UNUSED, "True"),), 20)
            continue
        if edits := tuple(_without_reentry(project)):
            yield Candidate(NOT_REENTRANT, edits, 10)
        if keyword(call, FIND_UNUSED):
            yield Candidate("do not look for unused parameters", (drop_keyword(syntax, call, FIND_UNUSED),), 12)
        yield Candidate("declare the graph static", (set_keyword(syntax, call, "static_graph", "True"),), 14)


def _without_reentry(project: Project) -> Iterator[Edit]:
    for file in project.sources.values():
        if "checkpoint" not in file.text:
            continue
        syntax = syntax_of(file)
        for call in calls_in(syntax.tree):
            is_checkpoint = syntax.qualified(call.func).startswith("torch.utils.checkpoint.checkpoint")
            setting = keyword(call, "use_reentrant")
            if is_checkpoint and (setting is None or is_true(setting)):
                yield set_keyword(syntax, call, "use_reentrant", "False")
