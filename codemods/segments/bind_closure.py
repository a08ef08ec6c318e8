"""Binds the variables that a checkpointed function closes over, as default arguments."""

import ast
from collections.abc import Iterator

from ...analysis.findings import Finding
from ...analysis.syntax import Closure, Syntax, names_bound, parameters_of
from ..candidate import Candidate, Project
from ..editing.functional import append_parameters

TITLE = "bind what the closure reads"


def propose(finding: Finding, project: Project) -> Iterator[Candidate]:
    rebound, _ = finding.facts.get("names", ([], []))
    for syntax, function in checkpointed_functions(finding, project):
        names = [name for name in rebound if name not in (*parameters_of(function), *names_bound(function))]
        if names:
            yield Candidate(TITLE, (append_parameters(syntax, function, [f"{name}={name}" for name in names]),), 10)


def checkpointed_functions(finding: Finding, project: Project) -> Iterator[tuple[Syntax, Closure]]:
    for syntax, node in project.find(finding.stack("defined")):
        line = finding.stack("defined")[0].line
        for function in ast.walk(node):
            if isinstance(function, Closure) and function.lineno == line:
                yield syntax, function
                break
