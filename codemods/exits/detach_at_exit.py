"""Detaches a tensor on its way into numpy or `deepcopy`."""

import ast
from collections.abc import Iterator

from ...analysis.findings import Finding
from ..candidate import Candidate, Project
from ..editing.detaching import detached
from ..editing.expressions import atom, replace
from ..editing.statements import module_name

MOST_READS = 3


def propose(finding: Finding, project: Project) -> Iterator[Candidate]:
    reads = list(project.expressions(finding.expressions("reads")))
    users = list(project.find(finding.stack("used")))
    for syntax, user in users[:1]:
        inside = set(ast.walk(user))
        own_reads = [(node, site) for _, node, site in reads if node in inside]
        for node, site in own_reads[:MOST_READS]:
            torch, _ = module_name(syntax, "torch")
            edit = replace(syntax, node, detached(atom(syntax.text(node)), site.layout, torch))
            yield Candidate("detach the tensor as it leaves the graph", (edit,), 10)
