"""Averages the gradients after the backward, where no call of the wrapper computes the same."""

import ast
from collections.abc import Iterator

from ...analysis.findings import Finding
from ...analysis.syntax import dotted
from ..candidate import Candidate, Project
from ..editing.order import statements_at
from ..editing.statements import indent_unit, insert_after, module_name

AVERAGING = """\
for {weight} in {wrapper}.parameters():
{unit}if {weight}.grad is not None:
{unit}{unit}{weight}.grad /= {torch}.distributed.get_world_size()
{unit}{unit}{torch}.distributed.all_reduce({weight}.grad)
"""


def propose(finding: Finding, project: Project) -> Iterator[Candidate]:
    for _, wrapping in statements_at(project, finding.stack("wrapped")[:1]):
        wrapper = dotted(wrapping.targets[0]) if isinstance(wrapping, ast.Assign) else ""
        for syntax, backward in statements_at(project, finding.stack("read")[:2]) if wrapper else ():
            torch, imports = module_name(syntax, "torch")
            weight = syntax.unused_name("weight", "parameter", "param", within=syntax.scope(backward))
            names = {"weight": weight, "wrapper": wrapper, "torch": torch}
            edit = insert_after(syntax, backward, AVERAGING.format(unit=indent_unit(syntax), **names))
            yield Candidate("average the gradients by hand", (*imports, edit), 40)
