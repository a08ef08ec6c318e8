"""Turns a plain container into one of `torch.nn`, and makes a converted weight a parameter again."""

import ast
from collections.abc import Iterator

from ...analysis.findings import Finding
from ...analysis.syntax import Syntax, called_name, dotted, is_true, keyword, words_in
from ...source.text import Edit
from ..candidate import Candidate, Project
from ..editing.expressions import atom, end_of, insert_at, replace, rewritten, start_of, without_keyword
from ..editing.statements import insert_after, nn_name

LISTS = ast.List | ast.ListComp | ast.Tuple
DICTS = ast.Dict | ast.DictComp


def propose(finding: Finding, project: Project) -> Iterator[Candidate]:
    container = finding.facts.get("container")
    for syntax, node in project.find((finding.stack("assigned") or finding.stack("made"))[:1]):
        statement = syntax.statement(node)
        value = getattr(statement, "value", None) if finding.stack("assigned") or node is statement else node
        if not isinstance(value, ast.expr) or container is None:
            continue
        if isinstance(value, ast.Tuple) and isinstance(syntax.parents[node], ast.Tuple):
            value = value.elts[list(ast.iter_child_nodes(syntax.parents[node])).index(node)]

        nn, imports = nn_name(syntax)
        if container == "Parameter":
            for rank, text in enumerate(_as_parameter(syntax, value)):
                edit = replace(syntax, value, f"{nn}.Parameter({text})")
                yield Candidate("make the final value the parameter", (*imports, edit), rank)
            continue
        if finding.facts.get("mixed"):
            if not finding.facts.get("nested") and isinstance(node, ast.Attribute):
                edit = _registered_beside(syntax, node, nn, is_dict=container == "ModuleDict")
                yield Candidate("list its modules in a ModuleList too", (*imports, edit), 10)
            continue
        edits = list(_wrapped(syntax, value, f"{nn}.{container}"))
        if finding.facts.get("nested"):
            for inner in _inner_containers(syntax, value, dotted(node)):
                edits += _wrapped(syntax, inner, f"{nn}.Module{'Dict' if isinstance(inner, DICTS) else 'List'}")
        yield Candidate(f"hold them in a {container}", (*imports, *edits), 10)


def _registered_beside(syntax: Syntax, holder: ast.Attribute, nn: str, is_dict: bool) -> Edit:
    """For a container that has to stay plain. The line goes after the last statement that may fill it."""
    assignment = syntax.statement(holder)
    last = [each for each in (assignment, *syntax.following(assignment)) if holder.attr in words_in(each)][-1]
    name = syntax.unused_name(f"{holder.attr}_modules")
    members = syntax.text(holder) + (".values()" if is_dict else "")
    modules = f"{nn}.ModuleList(m for m in {members} if isinstance(m, {nn}.Module))"
    return insert_after(syntax, last, f"{syntax.text(holder.value)}.{name} = {modules}")


def _wrapped(syntax: Syntax, value: ast.expr, kind: str) -> Iterator[Edit]:
    text = syntax.text(value)
    if text in ("[]", "{}", "list()", "dict()"):
        yield replace(syntax, value, f"{kind}()")
        return
    is_bare_tuple = isinstance(value, ast.Tuple) and atom(text) != text
    yield insert_at(syntax, start_of(syntax, value), f"{kind}([" if is_bare_tuple else f"{kind}(")
    yield insert_at(syntax, end_of(syntax, value), "])" if is_bare_tuple else ")")


def _inner_containers(syntax: Syntax, value: ast.expr, holder: str) -> Iterator[ast.expr]:
    """Those that are written inside it, or are added to it in the same function."""
    members = [*getattr(value, "elts", ()), *getattr(value, "values", ())]
    members += [getattr(value, field) for field in ("elt", "value") if hasattr(value, field)]
    for node in ast.walk(syntax.scope(value)) if holder else ():
        if isinstance(node, ast.Call) and dotted(node.func) == f"{holder}.append":
            members += node.args
    for member in members:
        if isinstance(member, LISTS | DICTS):
            yield member
            yield from _inner_containers(syntax, member, "")


def _as_parameter(syntax: Syntax, value: ast.expr) -> Iterator[str]:
    """The value, computed from a plain tensor."""
    text = syntax.text(value)
    for call in ast.walk(value):
        if not isinstance(call, ast.Call):
            continue
        inner = syntax.text(call)
        if called_name(call) in ("Parameter", "Variable") and call.args:
            plain = syntax.text(call.args[0])
            yield text.replace(inner, plain if call is value else atom(plain), 1)
        elif is_true(keyword(call, "requires_grad")):
            yield text.replace(inner, rewritten(inner, lambda node: without_keyword(node, "requires_grad")), 1)
        elif called_name(call) == "requires_grad_" and isinstance(call.func, ast.Attribute):
            yield text.replace(inner, atom(syntax.text(call.func.value)), 1)
    yield f"{atom(text)}.detach()"
