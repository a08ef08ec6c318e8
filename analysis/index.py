"""The index of a file's definitions and uses: where each variable is mentioned, and what gives it its values.

It follows Python's scopes, and takes no account of the order in which statements run.
"""

import ast
from collections import defaultdict
from collections.abc import Iterable
from functools import cached_property, lru_cache

from ..source.text import SourceFile
from .syntax import (
    Comprehension,
    Function,
    Import,
    ScopeNode,
    Syntax,
    argument,
    binds,
    dotted,
    imported_by,
    positional_of,
    syntax_of,
    variable_name,
    walk_scope,
)

# How many nodes a value is followed through.
MOST_SOURCES = 50


def index_of(file: SourceFile) -> "Index":
    return _index_of(syntax_of(file))


@lru_cache(maxsize=32)
def _index_of(syntax: Syntax) -> "Index":
    return Index(syntax)


class Index:
    def __init__(self, syntax: Syntax) -> None:
        self.file = syntax.file
        self.syntax = syntax
        self.parents = self.syntax.parents
        self.variables: dict[str, list[ast.AST]] = defaultdict(list)
        self.attributes: dict[str, list[ast.Attribute]] = defaultdict(list)
        self.shared: set[str] = set()  # Declared `global` or `nonlocal` somewhere.
        self._by_home: dict[str, dict[ast.AST, list[ast.AST]]] = {}
        for node in self.parents:
            if isinstance(node, ast.Attribute):
                self.attributes[node.attr].append(node)
            elif isinstance(node, ast.Global | ast.Nonlocal):
                self.shared.update(node.names)
            elif name := variable_name(node):
                self.variables[name].append(node)

    @cached_property
    def strings(self) -> set[str]:
        constants = (node.value for node in self.parents if isinstance(node, ast.Constant))
        return {value for value in constants if isinstance(value, str)}

    def has_word(self, *words: str) -> bool:
        """Whether the code, as opposed to a comment, has one of these as a name or a whole string."""
        return any(self.attributes.get(word) or self.variables.get(word) or word in self.strings for word in words)

    def method_calls(self, name: str) -> list[ast.Call]:
        return self.calls_of(self.attributes.get(name, ()))

    def calls_named(self, name: str) -> list[ast.Call]:
        """Of methods and of functions."""
        return [*self.method_calls(name), *self.calls_of(self.variables.get(name, ()))]

    def calls_of(self, callees: Iterable[ast.AST]) -> list[ast.Call]:
        """The calls of these names. A name that is not called gives none."""
        return list(filter(None, map(self.call_of, callees)))

    def call_of(self, callee: ast.AST) -> ast.Call | None:
        parent = self.parents.get(callee)
        return parent if isinstance(parent, ast.Call) and parent.func is callee else None

    def named(self, name: str) -> list[ast.Name | ast.Attribute]:
        """The variables of this name in any scope, and the attributes of any object, in the order of the source."""
        variables = [node for node in self.variables.get(name, ()) if isinstance(node, ast.Name)]
        return sorted([*variables, *self.attributes.get(name, ())], key=lambda node: (node.lineno, node.col_offset))

    def spelled(self, name: str) -> list[ast.Name | ast.Attribute]:
        """As `named`, for a whole dotted name such as "self.opt"."""
        return [node for node in self.named(name.rpartition(".")[2]) if dotted(node) == name]

    def stores(self, name: str) -> list[ast.Name | ast.Attribute]:
        """The places that set a dotted name, in any scope."""
        return [node for node in self.spelled(name) if isinstance(node.ctx, ast.Store)]

    def values_of(self, name: str, scope: ast.AST | None = None) -> list[ast.expr]:
        """What plain assignments give to a dotted name: those of one scope, or of the whole file."""
        stores = [store for store in self.stores(name) if scope in (None, self.syntax.scope(store))]
        return list(filter(None, map(self.assigned, stores)))

    def mentions(self, node: ast.AST) -> list[ast.AST]:
        """All that reads or binds the same variable, or may be the same attribute of `self`."""
        if isinstance(node, ast.Attribute):
            return self._attribute_mentions(node)
        return self.visible(variable_name(node), node)

    def visible(self, name: str, place: ast.AST) -> list[ast.AST]:
        """The mentions of the variable that a name would mean at a place."""
        if name in self.shared:
            return self.variables[name]
        homes = self._homes(name)
        return next((homes[scope] for scope in self._scopes(place) if scope in homes), [])

    def bindings(self, node: ast.AST) -> list[ast.AST]:
        return list(filter(binds, self.mentions(node)))

    def is_same(self, one: ast.AST, other: ast.AST) -> bool:
        """Whether two expressions are the same variable, or both get their value from one expression alone."""
        if dotted(one) == dotted(other) and other in self.mentions(one):
            return True
        # Calls are not followed: one `return SGD(...)` makes another object each time.
        origins = self.origins(one, into_calls=False)
        return len(origins) == 1 and origins == self.origins(other, into_calls=False)

    def qualified(self, node: ast.AST) -> str:
        """As `Syntax.qualified`, but empty if the name may be anything other than that import."""
        head = node
        while isinstance(head, ast.Attribute):
            head = head.value
        if not isinstance(head, ast.Name):
            return ""
        imported = set(map(self._imported_by, self.bindings(head)))
        if len(imported) != 1 or "" in imported:
            return ""
        return imported.pop() + dotted(node).removeprefix(head.id)

    def definition(self, node: ast.AST) -> ast.AST | None:
        """The only binding of a plain name."""
        bindings = self.bindings(node) if isinstance(node, ast.Name) else []
        return bindings[0] if len(bindings) == 1 else None

    def assigned(self, target: ast.AST) -> ast.expr | None:
        """The expression that a plain assignment gives to a target."""
        parent = self.parents[target]
        if isinstance(parent, ast.Assign | ast.AnnAssign | ast.NamedExpr):
            return parent.value
        if isinstance(parent, ast.Tuple):
            values = self.assigned(parent)
            if isinstance(values, ast.Tuple) and len(values.elts) == len(parent.elts):
                return next(value for name, value in zip(parent.elts, values.elts, strict=True) if name is target)
        return None

    def origins(self, node: ast.AST, into_calls: bool = True) -> set[ast.AST]:
        """The nodes that a value can come from. One that cannot be followed further is its own origin."""
        origins, seen, pending = set(), {node}, [node]
        while pending:
            current = pending.pop()
            sources = self._sources(current) if into_calls or not isinstance(current, ast.Call) else []
            if not sources:
                origins.add(current)
            pending += set(sources) - seen
            seen.update(sources)
            if len(seen) > MOST_SOURCES:
                return {node}
        return origins or {node}

    def makers(self, node: ast.AST) -> set[str]:
        """For each origin, what is called there or how the parameter is annotated, as in "torch.optim.SGD"."""
        named = (getattr(origin, "func", None) or getattr(origin, "annotation", None) for origin in self.origins(node))
        return {self.qualified(maker) if maker else "" for maker in named}

    def class_of(self, node: ast.AST) -> ast.ClassDef | None:
        return next((found for found in self.syntax.ancestors(node) if isinstance(found, ast.ClassDef)), None)

    def is_subclassed(self, definition: ast.ClassDef) -> bool:
        users = (self.parents[mention] for mention in self.mentions(definition) if mention is not definition)
        return any(isinstance(user, ast.ClassDef) for user in users)

    def _sources(self, node: ast.AST) -> list[ast.AST]:
        match node:
            case ast.Name(ctx=ast.Load()) | ast.Attribute(ctx=ast.Load()):
                return self.bindings(node)
            case ast.Name() | ast.Attribute():
                value = self.assigned(node)
                return [value] if value else []
            case ast.IfExp():
                return [node.body, node.orelse]
            case ast.arg():
                return self._arguments(node)
            case ast.Call():
                return _returned(self.definition(node.func))
        return []

    def _arguments(self, parameter: ast.arg) -> list[ast.AST]:
        """What the file's calls pass for a parameter. Empty unless each mention of the function says."""
        function = self.parents[self.parents[parameter]]
        if not isinstance(function, ast.FunctionDef) or parameter not in function.args.args:
            return []
        position = positional_of(function).index(parameter)
        passed: list[ast.AST] = []
        for mention in self.mentions(function):
            if mention is function:
                continue
            call = self.call_of(mention)
            value = argument(call, position, parameter.arg) if call else None
            if value is None:
                return []
            passed.append(value)
        return passed

    def _attribute_mentions(self, node: ast.Attribute) -> list[ast.AST]:
        owner = self.class_of(node)
        if owner is None or dotted(node.value) != "self":
            return []
        has_relatives = self.is_subclassed(owner) or any(map(self._is_local_class, owner.bases))
        mentions: list[ast.AST] = []
        for other in self.attributes[node.attr]:
            is_anothers = dotted(other.value) == "self" and self.class_of(other) is not owner
            if has_relatives or not is_anothers:
                mentions.append(other)
        return mentions

    def _is_local_class(self, node: ast.AST) -> bool:
        return isinstance(self.definition(node), ast.ClassDef)

    def _imported_by(self, binding: ast.AST) -> str:
        statement = self.parents[binding]
        if isinstance(statement, Import) and isinstance(binding, ast.alias):
            return imported_by(statement, binding)
        return ""

    def _homes(self, name: str) -> dict[ast.AST, list[ast.AST]]:
        """The mentions of a name, by the scope that binds it."""
        if name not in self._by_home:
            mentions = self.variables.get(name, [])
            homes = {self._scopes(mention)[0]: [] for mention in filter(binds, mentions)}
            for mention in mentions:
                if visible := [scope for scope in self._scopes(mention) if scope in homes]:
                    homes[visible[0]].append(mention)
            self._by_home[name] = homes
        return self._by_home[name]

    def _scopes(self, node: ast.AST) -> list[ast.AST]:
        """Those in which a name is looked up, innermost first."""
        scopes: list[ast.AST] = []
        child = node
        for parent in self.syntax.ancestors(node):
            is_hidden = isinstance(parent, ast.ClassDef) and bool(scopes)
            if _is_in_scope(node, child, parent) and not is_hidden:
                scopes.append(parent)
            child = parent
        return scopes


def _is_in_scope(node: ast.AST, child: ast.AST, parent: ast.AST) -> bool:
    if isinstance(parent, Comprehension):
        return True
    if not isinstance(parent, ScopeNode):
        return False
    # Defaults, decorators and bases belong to the scope around a definition.
    if isinstance(child, ast.arguments):
        return isinstance(node, ast.arg)
    return isinstance(child, ast.stmt) or child is parent.body


def _returned(function: ast.AST | None) -> list[ast.AST]:
    if not isinstance(function, Function) or function.decorator_list:
        return []
    returns = [node for node in walk_scope(function) if isinstance(node, ast.Return)]
    return [node.value or node for node in returns]
