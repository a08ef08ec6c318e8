"""`def`, `lambda` and `class`, and the making of instances."""

import ast
from collections.abc import Iterator
from dataclasses import replace

from ..syntax import defaults_of, uncalled
from . import modules
from .attributes import defined
from .machine import Machine
from .values import MISSING, UNKNOWN, Arguments, Class, Environment, External, GradMode, Instance, UserFunction, Value

BINDINGS = {"staticmethod", "classmethod", "property"}
NEUTRAL_BASES = {"object", "abc.ABC"}
AUTOGRAD_FUNCTIONS = {"torch.autograd.Function", "torch.autograd.function.Function"}
# A class with one of these decides for itself what its attributes are.
INTERCEPTORS = {"__new__", "__init_subclass__", "__del__"}
INTERCEPTORS |= {"__getattr__", "__getattribute__", "__setattr__"}


def define_function(run: Machine, node: ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda) -> Value:
    scope = run.scope
    if scope.is_class and scope.parent:
        scope = scope.parent  # A method does not see the variables of its class body.
    for outer in scope.chain():
        outer.captured = True

    defaults = {name: run.evaluate(default) for name, default in defaults_of(node).items()}
    function: Value = UserFunction(node, scope, defaults)
    for decorator in reversed(getattr(node, "decorator_list", [])):
        function = _decorate(run, decorator, function)
    return function


def define_class(run: Machine, node: ast.ClassDef) -> Value:
    bases = [run.evaluate(base) for base in node.bases]
    native = _common_native(bases)
    if native is None or node.keywords:
        is_running = run.scope.declared is None
        named = run.heap.expose(node, run.scope) if is_running else []
        return run.unknown(*bases, *named)

    ancestors = _ancestors(run, bases)
    kind = Class(run.new_names({"__name__": node.name}), ancestors, native)
    with run.inside(Environment(run.scope.file, run.scope, kind.names, is_class=True)):
        run.execute(node.body)
    for member in kind.names.values():
        if isinstance(member, UserFunction) and member.owner is None:
            member.owner = kind

    if node.decorator_list:
        if not _is_dataclass(run, node) or ancestors:
            return run.unknown(kind)
        kind.fields = tuple(_annotated_names(node))
    if INTERCEPTORS & kind.names.keys():
        return run.unknown(kind)
    return kind


def instantiate(run: Machine, kind: Class, call: Arguments) -> Value:
    instance = Instance(kind, run.new_names())
    if defined(kind, "__init__") is MISSING:
        if kind.fields is not None:
            for position, name in enumerate(kind.fields):
                instance.names[name] = call.get(position, name, kind.names.get(name, UNKNOWN))
            run.special(instance, "__post_init__")
            return instance
        if any(ancestor.fields is not None for ancestor in kind.ancestors):
            return run.unknown(kind, *call.values())  # It inherits a dataclass's `__init__`.
    run.call(run.attribute(instance, "__init__"), call)
    return instance


def _ancestors(run: Machine, bases: list[Value]) -> tuple[Class, ...]:
    inherited: list[Class] = []
    for base in bases:
        if isinstance(base, Class):
            inherited += base.lookup_order
    run.heap.spend(len(inherited))
    # A shared ancestor comes after all that derive from it.
    return tuple(reversed(dict.fromkeys(reversed(inherited))))


def _annotated_names(node: ast.ClassDef) -> Iterator[str]:
    for statement in node.body:
        if isinstance(statement, ast.AnnAssign) and isinstance(statement.target, ast.Name):
            yield statement.target.id


def _common_native(bases: list[Value]) -> str | None:
    """The one modelled class behind these bases. None if there are several, or one has no model."""
    natives = set(map(_native, bases)) - {"object"}
    if not natives:
        return "object"
    return natives.pop() if len(natives) == 1 else None


def _native(base: Value) -> str | None:
    if isinstance(base, Class):
        return base.native
    if not isinstance(base, External):
        return None
    if base.name in NEUTRAL_BASES:
        return "object"
    if base.name in AUTOGRAD_FUNCTIONS:
        return "Function"
    return modules.native_name(base.name)


def _decorate(run: Machine, node: ast.expr, function: Value) -> Value:
    decorator = run.evaluate(node)
    if decorator == External("torch.no_grad"):
        decorator = GradMode({"grad": False})
    if decorator == External("torch.compile"):
        return run.call(decorator, Arguments((function,)))
    if isinstance(function, UserFunction):
        if isinstance(decorator, GradMode):
            # `set_grad_enabled` switches when it is made, and switches back when it decorates.
            run.mode = decorator.previous or run.mode
            return replace(function, modes=(replace(decorator, previous=None), *function.modes))
        if isinstance(decorator, External) and decorator.name in BINDINGS:
            return replace(function, binding=decorator.name)
        if decorator == External("abc.abstractmethod"):
            return function
    # The project's own decorators are not followed either: most are built on `functools.wraps`.
    return run.unknown(decorator, function)


def _is_dataclass(run: Machine, node: ast.ClassDef) -> bool:
    first, *others = node.decorator_list
    return not others and run.evaluate(uncalled(first)) == External("dataclasses.dataclass")
