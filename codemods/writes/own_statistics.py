"""Gives a forward with frozen statistics its own copy of the buffers that a later forward updates."""

import ast
from collections.abc import Iterator

from ...analysis.findings import Finding
from ...analysis.syntax import Function, called_name, dotted
from ...source.text import Span
from ..candidate import Candidate, Project
from ..editing.functional import call_functionally
from ..editing.statements import module_name

TITLE = "call the frozen module with copies of its buffers"
MOST_CALLS = 2


def propose(finding: Finding, project: Project) -> Iterator[Candidate]:
    if not str(finding.facts.get("saver")).startswith("frozen_"):
        return
    # A call that the updating forward makes too would update the copies.
    updating = finding.stack("written")
    saved = finding.stack("saved")
    own = [(span, callee) for span, callee in zip(saved, (None, *saved), strict=False) if span not in updating]
    for span, callee in own[:MOST_CALLS]:
        for syntax, call in project.calls([span], ""):
            is_function = syntax.qualified(call.func).startswith("torch.") or _calls_by_name(call, callee, project)
            if is_function or not dotted(call.func):
                continue
            torch, imports = module_name(syntax, "torch")
            copies = f"{{name: buffer.clone() for name, buffer in {syntax.text(call.func)}.named_buffers()}}"
            yield Candidate(TITLE, (*imports, *call_functionally(syntax, call, copies, torch)), 18)


def _calls_by_name(call: ast.Call, callee: Span | None, project: Project) -> bool:
    """A module is called by its own name, and not by that of its `forward`."""
    for syntax, node in project.find([callee] if callee else []):
        function = syntax.scope(node)
        return isinstance(function, Function) and function.name == called_name(call)
    return False
