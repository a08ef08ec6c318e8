"""Moves a write to after the backward.

This helps where the read that was saved lies inside a layer, and cannot be cloned.
"""

import ast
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
            for node in (writer, *syntax.ancestors(writer)):
                if isinstance(node, ast.stmt) and backward in syntax.following(node):
                    move = move_after(syntax, node, backward)
                    yield Candidate("write after the backward", move, 60)
