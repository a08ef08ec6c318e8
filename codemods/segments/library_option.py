"""For a checkpoint inside a library: changes the option by which the program has turned it on.

model.gradient_checkpointing_enable()
model.enable_input_require_grads()  # or the LoRA weights behind the frozen embedding get no gradient
"""

import ast
from collections.abc import Iterator

from ...analysis.findings import Finding
from ...analysis.syntax import Syntax, called_name, calls_in, dotted, is_true, keyword, receiver, syntax_of
from ..candidate import Candidate, Project
from ..editing.expressions import replace, set_keyword
from ..editing.statements import insert_after
from .not_reentrant import CHECKPOINTS, TITLE

INPUTS_TITLE = "let the frozen embedding's output require grad"
OPTIONS = "gradient_checkpointing_kwargs"
NOT_REENTRANT = '{"use_reentrant": False}'


def propose(finding: Finding, project: Project) -> Iterator[Candidate]:
    if any(project.calls(finding.stack("segment")[:1], *CHECKPOINTS)):
        return
    for file in project.sources.values():
        if "use_reentrant" in file.text or "gradient_checkpointing" in file.text:
            syntax = syntax_of(file)
            for flag in filter(is_true, _reentrant_flags(syntax.tree)):
                yield Candidate(TITLE, (replace(syntax, flag, "False"),), 11)
            for call in calls_in(syntax.tree):
                yield from _for_transformers(syntax, call)


def _reentrant_flags(tree: ast.Module) -> Iterator[ast.expr]:
    """As a keyword, or in a dictionary of options."""
    for node in ast.walk(tree):
        if isinstance(node, ast.keyword) and node.arg == "use_reentrant":
            yield node.value
        elif isinstance(node, ast.Dict):
            for key, value in zip(node.keys, node.values, strict=True):
                if isinstance(key, ast.Constant) and key.value == "use_reentrant":
                    yield value


def _for_transformers(syntax: Syntax, call: ast.Call) -> Iterator[Candidate]:
    if keyword(call, OPTIONS):
        return
    if keyword(call, "gradient_checkpointing"):
        yield Candidate(TITLE, (set_keyword(syntax, call, OPTIONS, NOT_REENTRANT),), 13)
    elif called_name(call) == "gradient_checkpointing_enable" and (model := dotted(receiver(call))):
        # Releases before 4.35 take no options here.
        edit = insert_after(syntax, syntax.statement(call), f"{model}.enable_input_require_grads()\n")
        yield Candidate(INPUTS_TITLE, (edit,), 12)
