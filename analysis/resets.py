"""Finds code that would give carried state a fresh value, the value that it started from, and the lists of a loss."""

import ast
from collections.abc import Iterator

from ..source.text import Sources, Span
from .findings import Finding
from .syntax import Function, Loop, Syntax, called_name, dotted, statements_in, syntax_of

CLEARING = {"zero_", "fill_", "clear"}


def resets_of(finding: Finding, sources: Sources) -> Iterator[Span]:
    """Statements, outside constructors, that replace the finding's state with a value that does not come from it."""
    for site in finding.expressions("reads"):
        if site.span.path not in sources:
            continue
        syntax = syntax_of(sources[site.span.path])
        read = syntax.node_at(site.span)
        if isinstance(read, ast.Attribute):
            files = [syntax_of(file) for file in sources.values() if read.attr in file.text]
            found = [(other, node) for other in files for node in statements_in(other.tree) if _resets(node, read.attr)]
        elif isinstance(read, ast.Name):
            scope = syntax.scope(read)
            found = [(syntax, n) for n in statements_in(scope) if syntax.scope(n) is scope and _resets(n, read.id)]
        else:
            continue
        for other, statement in found:
            if not _constructs(other, statement) and not _is_alternative(other.parents[statement], statement):
                yield other.span(statement)


def is_in_a_loop(reset: Span, sources: Sources) -> bool:
    syntax = syntax_of(sources[reset.path])
    statement = syntax.node_at(reset)
    return statement is not None and any(isinstance(node, Loop) for node in syntax.ancestors(statement))


def first_values(state: str, backward: ast.stmt, syntax: Syntax, sources: Sources) -> list[tuple[Syntax, ast.expr]]:
    """What a constructor gives an attribute, or what a variable is given before the loop around a backward."""
    owner, _, name = state.rpartition(".")
    if owner:
        files = [syntax_of(file) for file in sources.values() if name in file.text]
        statements = [(file, node) for file in files for node in statements_in(file.tree) if _constructs(file, node)]
    else:
        loops = [node for node in syntax.ancestors(backward) if isinstance(node, Loop)]
        start = loops[0].lineno if loops else backward.lineno
        own = (node for node in statements_in(syntax.scope(backward)) if syntax.scope(node) is syntax.scope(backward))
        statements = [(syntax, node) for node in own if node.lineno < start]
    return [(file, value) for file, statement in statements for value in _assigned(statement, name, bool(owner))]


def _constructs(syntax: Syntax, statement: ast.stmt) -> bool:
    scope = syntax.scope(statement)
    return isinstance(scope, Function) and scope.name == "__init__"


def _assigned(statement: ast.stmt, name: str, is_attribute: bool) -> Iterator[ast.expr]:
    pairs: list[tuple[ast.expr, ast.expr]] = []
    match statement:
        case ast.Assign(targets=[ast.Tuple(elts=targets)], value=ast.Tuple(elts=values)):
            pairs = list(zip(targets, values, strict=False))
        case ast.Assign(targets=targets, value=value):
            pairs = [(target, value) for target in targets]
        case ast.AnnAssign(target=target, value=ast.expr() as value):
            pairs = [(target, value)]
        case ast.Expr(value=ast.Call(args=[ast.Constant(value=registered), value, *_]) as call):
            if is_attribute and registered == name and called_name(call) == "register_buffer":
                yield value
    for target, value in pairs:
        if _name(target) == name and isinstance(target, ast.Attribute) == is_attribute:
            yield value


def lists_behind(backward: ast.stmt, syntax: Syntax, sources: Sources) -> list[str]:
    """The lists that the project appends to, and from which this backward's loss is computed in its own function."""
    appended = {
        _name(node.value)
        for file in sources.values()
        if ".append" in file.text or ".extend" in file.text
        for node in ast.walk(file.tree)
        if isinstance(node, ast.Attribute) and node.attr in ("append", "extend")
    }
    scope = syntax.scope(backward)
    earlier = [node for node in statements_in(scope) if node.lineno < backward.lineno and syntax.scope(node) is scope]
    wanted, fresh = _read(backward), set()
    for statement in reversed(earlier):
        filled, source = _flow(statement)
        if source is not None and wanted.keys() & filled:
            wanted |= _read(source)
            is_in_step = isinstance(statement, ast.Assign) and statement in syntax.block(backward)
            fresh |= filled if is_in_step else set()
    return [name for name in wanted if name.rpartition(".")[2] in appended and name not in fresh]


def _flow(statement: ast.stmt) -> tuple[set[str], ast.AST | None]:
    """The names to which a statement gives a value, and where that comes from."""
    match statement:
        case ast.Assign(targets=targets, value=source):
            return {name for target in targets for name in _read(target)}, source
        case ast.AugAssign(target=target, value=source) | ast.For(target=target, iter=source):
            return set(_read(target)), source
        case ast.Expr(value=ast.Call(func=ast.Attribute(value=target, attr="append" | "extend" | "insert")) as source):
            return {dotted(target)}, source
    return set(), None


def _read(node: ast.AST) -> dict[str, None]:
    return dict.fromkeys(filter(None, map(dotted, ast.walk(node))))


def _is_alternative(parent: ast.AST, statement: ast.stmt) -> bool:
    """`if state is None: state = zeros` sets a first value, and resets nothing."""
    if not isinstance(parent, ast.If) or not isinstance(statement, ast.Assign):
        return False
    test = ast.unparse(parent.test)
    return "None" in test and _name(statement.targets[0]) in test


def _resets(statement: ast.stmt, name: str) -> bool:
    if isinstance(statement, ast.Expr) and called_name(statement.value) in CLEARING:
        return any(_name(node) == name for node in ast.walk(statement))
    if not isinstance(statement, ast.Assign):
        return False
    targets = [node for target in statement.targets for node in getattr(target, "elts", [target])]
    return any(_name(node) == name for node in targets) and all(
        _name(node) != name for node in ast.walk(statement.value)
    )


def _name(node: ast.AST) -> str:
    return node.attr if isinstance(node, ast.Attribute) else node.id if isinstance(node, ast.Name) else "?"
