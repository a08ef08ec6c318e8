"""Carried state: the code that would reset it, its first value, and the lists behind a loss."""

import ast
from collections.abc import Iterator

from ..source.text import Sources, Span
from .findings import Finding
from .syntax import Function, Loop, Syntax, called_name, dotted, last_name, statements_in, syntax_of

CLEARING = {"zero_", "fill_", "clear"}


def resets_of(finding: Finding, sources: Sources) -> Iterator[Span]:
    """Statements that replace the finding's state with a value that does not come from it.

    Those in constructors do not count.
    """
    for site in finding.expressions("reads"):
        if site.span.path not in sources:
            continue
        syntax = syntax_of(sources[site.span.path])
        read = syntax.node_at(site.span)
        if isinstance(read, ast.Attribute):
            name = read.attr
            statements = _statements_of_files_with(name, sources)
        elif isinstance(read, ast.Name):
            name = read.id
            statements = [(syntax, statement) for statement in _statements_beside(read, syntax)]
        else:
            continue

        for file, statement in statements:
            if _resets(statement, name) and not _sets_first_value(file, statement):
                yield file.span(statement)


def is_in_a_loop(reset: Span, sources: Sources) -> bool:
    syntax = syntax_of(sources[reset.path])
    statement = syntax.node_at(reset)
    if statement is None:
        return False
    return any(isinstance(node, Loop) for node in syntax.ancestors(statement))


def first_values(
    state: str,
    backward: ast.stmt,
    syntax: Syntax,
    sources: Sources,
) -> list[tuple[Syntax, ast.expr]]:
    """What an attribute gets in a constructor, or a variable before the backward's loop."""
    owner, _, name = state.rpartition(".")
    if owner:
        everywhere = _statements_of_files_with(name, sources)
        statements = [(file, node) for file, node in everywhere if _constructs(file, node)]
    else:
        loops = (node for node in syntax.ancestors(backward) if isinstance(node, Loop))
        start = next(loops, backward).lineno
        beside = _statements_beside(backward, syntax)
        statements = [(syntax, node) for node in beside if node.lineno < start]

    found = []
    for file, statement in statements:
        for value in _assigned(statement, name, is_attribute=bool(owner)):
            found.append((file, value))
    return found


def _statements_of_files_with(name: str, sources: Sources) -> Iterator[tuple[Syntax, ast.stmt]]:
    for file in sources.values():
        if name in file.text:
            syntax = syntax_of(file)
            for statement in statements_in(syntax.tree):
                yield syntax, statement


def _statements_beside(node: ast.AST, syntax: Syntax) -> list[ast.stmt]:
    """Those of the node's own scope, without those of the scopes inside it."""
    scope = syntax.scope(node)
    return [statement for statement in statements_in(scope) if syntax.scope(statement) is scope]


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
    """The lists that the project appends to, and that this backward's loss is computed from.

    Only the backward's own function is searched.
    """
    wanted = _read(backward)
    renewed: set[str] = set()  # Assigned in the backward's own block, so at every step.
    for statement in reversed(_statements_beside(backward, syntax)):
        if statement.lineno >= backward.lineno:
            continue
        filled, source = _flow(statement)
        if source is not None and wanted.keys() & filled:
            wanted |= _read(source)
            if isinstance(statement, ast.Assign) and statement in syntax.block(backward):
                renewed |= filled

    appended = set(_appended_names(sources))
    return [name for name in wanted if name.rpartition(".")[2] in appended and name not in renewed]


def _appended_names(sources: Sources) -> Iterator[str]:
    for file in sources.values():
        if ".append" not in file.text and ".extend" not in file.text:
            continue
        for node in ast.walk(file.tree):
            if isinstance(node, ast.Attribute) and node.attr in ("append", "extend"):
                yield _name(node.value)


def _flow(statement: ast.stmt) -> tuple[set[str], ast.AST | None]:
    """The names to which a statement gives a value, and where that comes from."""
    match statement:
        case ast.Assign(targets=targets, value=source):
            return {name for target in targets for name in _read(target)}, source
        case ast.AugAssign(target=target, value=source) | ast.For(target=target, iter=source):
            return set(_read(target)), source
        case ast.Expr(value=ast.Call(func=ast.Attribute() as method) as source):
            if method.attr in ("append", "extend", "insert"):
                return {dotted(method.value)}, source
    return set(), None


def _read(node: ast.AST) -> dict[str, None]:
    """The dotted names in a node, as a set that keeps its order."""
    return dict.fromkeys(filter(None, map(dotted, ast.walk(node))))


def _sets_first_value(syntax: Syntax, statement: ast.stmt) -> bool:
    """A constructor resets nothing, and neither does `if state is None: state = zeros`."""
    if _constructs(syntax, statement):
        return True
    parent = syntax.parents[statement]
    if not isinstance(parent, ast.If) or not isinstance(statement, ast.Assign):
        return False
    test = ast.unparse(parent.test)
    return "None" in test and _name(statement.targets[0]) in test


def _resets(statement: ast.stmt, name: str) -> bool:
    if isinstance(statement, ast.Expr) and called_name(statement.value) in CLEARING:
        return _mentions(statement, name)
    if not isinstance(statement, ast.Assign):
        return False
    targets = []
    for target in statement.targets:
        targets += getattr(target, "elts", [target])
    return name in map(_name, targets) and not _mentions(statement.value, name)


def _mentions(node: ast.AST, name: str) -> bool:
    return name in map(_name, ast.walk(node))


def _name(node: ast.AST) -> str:
    """Never empty, as an empty name would be found in every text."""
    return last_name(node) or "?"
