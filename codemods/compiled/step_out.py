"""Moves all but the forward pass out of a function that is compiled whole.

That is the backward, clipping, scaler, scheduler, step and `zero_grad`.
"""

import ast
from collections.abc import Iterator, Sequence

from ...analysis.findings import Finding
from ...analysis.syntax import Syntax, keyword
from ..candidate import Candidate, Project
from ..editing.expressions import drop_keyword
from ..editing.functional import module_calls
from ..editing.statements import NotApplicable
from .call_sites import move_to_call_sites
from .compiled_function import split
from .compiled_training import CompiledTraining
from .extract_forward import split_decorated, split_wrapped

TITLE = "move the backward and the step out of the compiled function"

Located = tuple[Syntax, ast.AST]


def propose(finding: Finding, project: Project) -> Iterator[Candidate]:
    for syntax, compiler in project.find(finding.stack("compiled")[:1]):
        training_calls = list(project.find([*finding.stack("backward"), *finding.stack("step")]))
        function = _compiled_function(finding, training_calls)
        if function is None or function not in syntax.parents or not isinstance(compiler, ast.expr):
            continue

        parts = split(function, [node for _, node in training_calls])
        needs_weights = finding.facts["compiler"] == "aot_function"
        modules = module_calls(finding, project) if needs_weights else {}
        training = CompiledTraining(syntax, function, compiler, parts, modules)

        if not parts.forward and not parts.loss:
            yield from _allow_graph_break(finding, syntax, compiler)
        elif compiler in function.decorator_list:
            yield Candidate(TITLE, tuple(split_decorated(training)), 10)
        else:
            for rank, rewrite in ((10, move_to_call_sites), (20, split_wrapped)):
                try:
                    edits = tuple(rewrite(training, project))
                except NotApplicable:
                    continue
                yield Candidate(TITLE, edits, rank)


def _compiled_function(finding: Finding, training_calls: Sequence[Located]) -> ast.FunctionDef | None:
    """The function around one of the calls that begins where the compiled function does."""
    definition = finding.facts.get("definition")
    if definition is None:
        return None
    for syntax, call in training_calls:
        for node in syntax.ancestors(call):
            if isinstance(node, ast.FunctionDef) and _starts_at(node, definition.line):
                return node
    return None


def _starts_at(function: ast.FunctionDef, line: int) -> bool:
    """The code object of a decorated function begins at its first decorator."""
    return any(node.lineno == line for node in [function, *function.decorator_list])


def _allow_graph_break(finding: Finding, syntax: Syntax, compiler: ast.expr) -> Iterator[Candidate]:
    """Only for a function in which nothing would remain."""
    if finding.expressions("modules"):
        return
    if isinstance(compiler, ast.Call) and keyword(compiler, "fullgraph"):
        edit = drop_keyword(syntax, compiler, "fullgraph")
        yield Candidate("let the optimizer's step break the graph", (edit,), 10)
