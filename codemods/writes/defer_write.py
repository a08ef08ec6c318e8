"""Moves a write to after the backward.

This helps where the read that was saved lies inside a layer, and cannot be cloned.
"""

from collections.abc import Iterator

from ...analysis.findings import Finding
from ..candidate import Candidate, Project
from ..editing.statements import move_after


def propose(finding: Finding, project: Project) -> Iterator[Candidate]:
    for syntax, reader in project.find(finding.stack("read")):
        backward = syntax.statement(reader)
        for _, writer in project.find(finding.stack("written")):
            if writer not in syntax.parents:  # It is in another file.
                continue
            for statement in syntax.enclosing(writer):
                also_saves = any(map(syntax.span(statement).contains, finding.stack("saved")))
                if backward in syntax.following(statement) and not also_saves:
                    yield Candidate("write after the backward", move_after(syntax, statement, backward), 60)
