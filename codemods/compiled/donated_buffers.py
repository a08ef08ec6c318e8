"""Tells the compiler that a graph may be retained, so that its backward leaves saved tensors alone."""

import ast
from collections.abc import Iterator

from ...analysis.findings import Finding
from ...analysis.syntax import Syntax
from ..candidate import Candidate, Project
from ..editing.statements import NotApplicable, insert_after

# `import torch` alone does not load this module.
CONFIG = "torch._functorch.config"


def propose(finding: Finding, project: Project) -> Iterator[Candidate]:
    """The setting has to precede the first compiled call, so it goes with the file's imports."""
    for syntax, _ in project.find([*finding.stack("compiled"), *finding.stack("read")]):
        imports = _first_imports(syntax)
        lines = [f"{CONFIG}.donated_buffer = False"]
        if not any(map(_imports_config, imports)):
            lines.insert(0, f"import {CONFIG}")
        edit = insert_after(syntax, imports[-1], "\n".join(lines))
        yield Candidate("stop the compiled backward from reusing saved tensors", (edit,), 10)
        return


def _first_imports(syntax: Syntax) -> list[ast.stmt]:
    """The imports up to the end of the group that holds torch's. What precedes that may prepare it."""
    imports: list[ast.stmt] = []
    for statement in syntax.tree.body:
        if isinstance(statement, ast.Import | ast.ImportFrom):
            imports.append(statement)
        elif any("torch" in syntax.text(earlier) for earlier in imports):
            break
    if not imports:
        raise NotApplicable("the file imports nothing")
    return imports


def _imports_config(statement: ast.stmt) -> bool:
    if not isinstance(statement, ast.Import):
        return False
    return any(alias.name == CONFIG and not alias.asname for alias in statement.names)
