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
    with_callees = zip(saved, (None, *saved), strict=False)
    own = [(span, callee) for span, callee in with_callees if span not in updating]
    for span, callee in own[:MOST_CALLS]:
        for syntax, call in project.calls([span], ""):
            module = dotted(call.func)
            is_torchs = syntax.qualified(call.func).startswith("torch.")
            if not module or is_torchs or _calls_by_name(call, callee, project):
                continue
            torch, imports = module_name(syntax, "torch")
            copies = f"{{name: buffer.clone() for name, buffer in {module}.named_buffers()}}"
            edits = call_functionally(syntax, call, copies, torch)
            yield Candidate(TITLE, (*imports, *edits), 18)


def _calls_by_name(call: ast.Call, callee: Span | None, project: Project) -> bool:
    """Whether the call names the function that it entered, as `self.encode(x)` does and `net(x)` does not."""
    for syntax, node in project.find([callee] if callee else []):
        function = syntax.scope(node)
        return isinstance(function, Function) and function.name == called_name(call)
    return False
