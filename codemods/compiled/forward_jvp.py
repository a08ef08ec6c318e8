"""Takes a jvp of compiled code in forward mode, and compiles that too.

`torch.autograd.functional.jvp` differentiates a backward pass, which compiled code does not allow.

    value, slope = torch.autograd.functional.jvp(model, (x,), (v,), create_graph=True)
    value, slope = torch.compile(lambda: torch.func.jvp(model, (x,), (v,)))()

Without the outer `torch.compile`, Dynamo would silently run the model uncompiled.
"""

import ast
from collections.abc import Iterator

from ...analysis.findings import Finding
from ...analysis.syntax import Syntax, is_true, keyword, names_read
from ...source.text import Edit
from ..candidate import Candidate, Project
from ..editing.expressions import replace
from ..editing.statements import headed, module_name, replace_statements, source_of

TITLE = "take the jvp in forward mode, inside compiled code"
JVP = "torch.autograd.functional.jvp"


def propose(finding: Finding, project: Project) -> Iterator[Candidate]:
    # Such a call makes the derivative, and differentiates it again, all by itself.
    if finding.stack("backward")[:1] != finding.stack("read")[:1]:
        return
    settings = "".join(_settings(finding, project))
    for syntax, call in project.calls(finding.stack("backward")[:1], "jvp"):
        name = syntax.qualified(call.func)
        if name.startswith("torch.") and name != JVP:
            continue
        torch, imports = module_name(syntax, "torch")
        for arguments in _arguments(syntax, call):
            compiled = f"{torch}.compile(lambda: {torch}.func.jvp({arguments}){settings})()"
            yield Candidate(TITLE, (*imports, _in_grad_mode(syntax, call, compiled, torch)), 20)


def _settings(finding: Finding, project: Project) -> Iterator[str]:
    """The keywords of the model's own `torch.compile` that mean the same in any file."""
    for syntax, compiler in project.calls(finding.stack("compiled")[:1], "compile"):
        for setting in compiler.keywords:
            if not names_read(setting.value):
                yield f", {syntax.text(setting)}"


def _arguments(syntax: Syntax, call: ast.Call) -> Iterator[str]:
    """`torch.func.jvp` takes tuples only, where the other also takes a single tensor."""
    given = [*call.args[:3], *filter(None, (keyword(call, name) for name in ("func", "inputs", "v")))]
    texts = [syntax.text(argument) for argument in given]
    if len(given) == 3 and not any(isinstance(argument, ast.Tuple | ast.Starred) for argument in given):
        yield "{}, ({},), ({},)".format(*texts)
    yield ", ".join(texts)


def _in_grad_mode(syntax: Syntax, call: ast.Call, compiled: str, torch: str) -> Edit:
    """Only with `create_graph` did the results have a graph."""
    create_graph = call.args[3] if len(call.args) > 3 else keyword(call, "create_graph")
    if is_true(create_graph):
        return replace(syntax, call, compiled)
    mode = "no_grad()" if create_graph is None else f"set_grad_enabled({syntax.text(create_graph)})"
    statement = syntax.statement(call)
    body = source_of(syntax, [statement]).replace(syntax.text(call), compiled, 1)
    return replace_statements(syntax, [statement], headed(syntax, f"with {torch}.{mode}:", body))
