"""Lets a recomputation see the state that its forward pass saw: the random numbers, attributes, and no cache."""

import ast
from collections.abc import Iterator

from ...analysis.findings import Finding
from ...analysis.syntax import Function, Syntax, defaults_of, dotted, is_true, keyword, names_read, syntax_of
from ...faults.checkpoint.rule import CALLEE
from ...source.text import Edit
from ..candidate import Candidate, Project
from ..editing.expressions import atom, drop_keyword, replace, set_keyword
from ..editing.functional import append_parameters
from ..editing.statements import indent_unit, insert_before, module_name
from .bind_closure import TITLE as BIND
from .bind_closure import checkpointed_functions

# In the forward pass the state is the present one, and what the function does to it stays.
REPLAYING = """\
def {name}(*args, state={read}{bound}, **kwargs):
    present = {read}
    {go_back}
    try:
        return {callee}(*args, **kwargs)
    finally:
        if {differs}:
            {come_back}

"""


def propose(finding: Finding, project: Project) -> Iterator[Candidate]:
    _, reassigned = finding.facts.get("names", ([], []))
    for syntax, call in project.calls(finding.stack("segment")[:1], "checkpoint", "checkpoint_sequential"):
        if keyword(call, "preserve_rng_state"):
            yield Candidate("preserve the random state", (drop_keyword(syntax, call, "preserve_rng_state"),), 12)
        if reassigned and call.args:
            yield from _bound_attributes(finding, project, reassigned)
            yield _with_old_attributes(syntax, call, reassigned)
        if call.args and any("random" in syntax_of(file).imports.values() for file in project.sources.values()):
            yield _with_old_random_state(syntax, call)
    yield from _without_cache(finding, project)


def _bound_attributes(finding: Finding, project: Project, attributes: list[str]) -> Iterator[Candidate]:
    """For a closure that reads `self.scale` itself, adds the parameter `bound_scale=self.scale`."""
    for syntax, function in checkpointed_functions(finding, project):
        reads = [node for node in ast.walk(function) if isinstance(node, ast.Attribute) and dotted(node) in attributes]
        if not reads or any(isinstance(node.ctx, ast.Store) for node in reads):
            continue
        names = {dotted(node): syntax.unused_name(f"bound_{node.attr}") for node in reads}
        edits = [replace(syntax, node, names[dotted(node)]) for node in reads]
        defaults = [f"{name}={attribute}" for attribute, name in names.items()]
        yield Candidate(BIND, (append_parameters(syntax, function, defaults), *edits), 14)


def _with_old_attributes(syntax: Syntax, call: ast.Call, attributes: list[str]) -> Candidate:
    callee = call.args[0]
    methods = {node.name for node in ast.walk(syntax.tree) if isinstance(node, Function)}
    owner = callee.value if isinstance(callee, ast.Attribute) and callee.attr in methods else callee
    targets = [attribute.replace(CALLEE, syntax.text(owner)) for attribute in attributes]
    joined = ", ".join(targets)
    read, differs = joined, "present is not state"
    if len(targets) > 1:
        read, differs = f"({joined})", "any(now is not then for now, then in zip(present, state))"
    edits = _replaying(syntax, call, read, f"{joined} = {{}}", differs)
    return Candidate("recompute from the state that the forward pass had", edits, 20)


def _with_old_random_state(syntax: Syntax, call: ast.Call) -> Candidate:
    """Checkpointing restores torch's random state, and not Python's."""
    random, imports = module_name(syntax, "random")
    edits = _replaying(syntax, call, f"{random}.getstate()", f"{random}.setstate({{}})", "present != state")
    return Candidate("recompute with the random numbers that the forward pass had", (*imports, *edits), 22)


def _replaying(syntax: Syntax, call: ast.Call, read: str, write: str, differs: str) -> tuple[Edit, ...]:
    """`write` has a `{}` for the state."""
    callee = call.args[0]
    # A loop may rebind the variables that the new closure reads.
    variables = names_read(ast.parse(read), *([] if isinstance(callee, ast.Lambda) else [callee]))
    bound = [name for name in variables if name != "self" and name not in syntax.imports]
    name = syntax.unused_name("replayed")
    text = REPLAYING.replace("    ", indent_unit(syntax)).format(
        name=name,
        read=read,
        bound="".join(f", {each}={each}" for each in bound),
        go_back=write.replace("{}", "state"),
        callee=atom(syntax.text(callee)),
        differs=differs,
        come_back=write.replace("{}", "present"),
    )
    return insert_before(syntax, syntax.statement(call), text), replace(syntax, callee, name)


def _without_cache(finding: Finding, project: Project) -> Iterator[Candidate]:
    """A function on the way to the segment may have a switch for the cache, which training does not need."""
    frames = list(project.find(finding.stack("segment")))
    for (syntax, node), (caller_syntax, caller) in zip(frames, frames[1:], strict=False):
        function = syntax.scope(node)
        if not isinstance(function, Function) or not isinstance(caller, ast.Call):
            continue
        for parameter, default in defaults_of(function).items():
            if "cache" in parameter and (is_true(default) or is_true(keyword(caller, parameter))):
                edit = set_keyword(caller_syntax, caller, parameter, "False")
                yield Candidate("train without the cache", (edit,), 15)
