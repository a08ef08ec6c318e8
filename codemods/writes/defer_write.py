"""Moves a write to after the backward, where the read that was saved lies inside a layer and cannot be cloned."""

import ast
from collections.abc import Iterator

from ...analysis.findings import Finding
from ..candidate import Candidate, Project
from ..editing.statements import insert_after, remove, source_of


def propose(finding: Finding, project: Project) -> Iterator[Candidate]:
    for syntax, reader in project.find(finding.stack("read")):
        backward = syntax.statement(reader)
        for _, writer in project.find(finding.stack("written")):
            for node in (writer, *syntax.ancestors(writer)) if writer in syntax.parents else ():
                if isinstance(node, ast.stmt) and backward in syntax.following(node):
                    move = (remove(syntax, [node]), insert_after(syntax, backward, source_of(syntax, [node])))
                    yield Candidate("write after the backward", move, 60)
