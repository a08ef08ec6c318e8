"""Detaches a tensor on its way into numpy or `deepcopy`."""

import ast
from collections.abc import Iterator

from ...analysis.findings import Finding
from ..candidate import Candidate, Project
from ..editing.expressions import atom, replace
from ..editing.statements import module_name
from ..graphs.detach_state import detached


def propose(finding: Finding, project: Project) -> Iterator[Candidate]:
    reads = list(project.expressions(finding.expressions("reads")))
    for user_syntax, user in list(project.find(finding.stack("used")))[:1]:
        inside = set(ast.walk(user))
        for syntax, node, site in [read for read in reads if read[1] in inside][:3]:
            text = detached(atom(syntax.text(node)), site.layout, module_name(user_syntax, "torch")[0])
            yield Candidate("detach the tensor as it leaves the graph", (replace(syntax, node, text),), 10)
