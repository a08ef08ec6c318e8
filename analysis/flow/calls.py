"""Calls: the project's own functions are followed, and the rest goes to the model of the callee."""

import ast
from contextlib import ExitStack

from ..syntax import positional_of
from . import containers, custom, library, modules, optimizers, tensors
from .attributes import defined
from .definitions import instantiate
from .graph import AbstractTensor
from .machine import Machine, PathEnds
from .values import MISSING, Arguments, Bound, Class, Environment, External, Instance, Method, UserFunction, Value

# What `ModuleList`, `ModuleDict` and the like share with a list or a dict.
CONTAINER_METHODS = ("append", "extend", "insert", "keys", "values", "items")


def call_value(run: Machine, callee: Value, call: Arguments) -> Value:
    match callee:
        case UserFunction():
            return invoke(run, callee, call)
        case Bound():
            return invoke(run, callee.function, call.after(callee.receiver))
        case External():
            return library.call_external(run, callee.name, call)
        case Method():
            return _call_method(run, callee.receiver, callee.name, call)
        case Class():
            return instantiate(run, callee, call)
        case Instance(escaped=False) if defined(callee.kind, "__call__") is not MISSING:
            return run.call(run.attribute(callee, "__call__"), call)
        case Instance(escaped=False) if modules.is_module(callee):
            return run.call(run.attribute(callee, "forward"), call)
    return run.unknown(callee, *call.values())


def invoke(run: Machine, function: UserFunction, call: Arguments) -> Value:
    node = function.node
    file = function.scope.file
    if isinstance(node, ast.AsyncFunctionDef) or run.project.is_generator(node, file):
        return run.unknown(function, *call.values())  # Its body runs later, piece by piece.
    scope = Environment(file, function.scope, run.new_names(_bind_parameters(run, function, call)))
    if function.owner and call.args:
        scope.method = function.owner, call.args[0]
    return run_body(run, function, scope, is_called=True)


def run_body(run: Machine, function: UserFunction, scope: Environment, is_called: bool) -> Value:
    node = function.node
    run.entered.add(node)
    before = run.caller, run.node, run.scope
    run.caller = run.here() if is_called else None
    run.node, run.scope = node, scope
    try:
        with ExitStack() as modes:
            for mode in function.modes:
                modes.enter_context(run.under(mode))
            if isinstance(node, ast.Lambda):
                return run.evaluate(node.body)
            return run.landing("return", lambda: run.execute(node.body), scope)
    finally:
        run.caller, run.node, run.scope = before


def _bind_parameters(run: Machine, function: UserFunction, call: Arguments) -> dict[str, Value]:
    signature = function.node.args
    positional = [parameter.arg for parameter in positional_of(function.node)]
    named = {*positional, *(parameter.arg for parameter in signature.kwonlyargs)}
    run.heap.spend(len(named) // 4)

    values = dict(function.defaults)
    values.update(zip(positional, call.args, strict=False))
    extra_args = call.args[len(positional) :]
    extra_keywords = {}
    for name, value in call.keywords.items():
        if name in named:
            values[name] = value
        else:
            extra_keywords[name] = value

    has_too_few = named - values.keys()
    has_too_many = (extra_args and not signature.vararg) or (extra_keywords and not signature.kwarg)
    if has_too_few or has_too_many:
        raise PathEnds  # Python raises a TypeError.
    if signature.vararg:
        values[signature.vararg.arg] = extra_args
    if signature.kwarg:
        values[signature.kwarg.arg] = run.new_table(extra_keywords)
    return values


def _call_method(run: Machine, receiver: Value, name: str, call: Arguments) -> Value:
    if isinstance(receiver, AbstractTensor):
        return tensors.call_method(run, receiver, name, call)
    if isinstance(receiver, Class) and receiver.native == "Function" and name == "apply":
        return custom.apply(run, receiver, call)
    if not isinstance(receiver, Instance) or receiver.escaped:
        return containers.call_method(run, receiver, name, call)
    return _call_inherited(run, receiver, name, call)


def _call_inherited(run: Machine, receiver: Instance, name: str, call: Arguments) -> Value:
    """A method that an instance has from the modelled class behind its own."""
    held = modules.contents(receiver)
    if held is not receiver and name in CONTAINER_METHODS:
        result = containers.call_method(run, held, name, call)
        if any(map(modules.is_plain_tensor, getattr(held, "members", ()))):
            return run.unknown(receiver)
        return receiver if result is None else result  # Unlike a list's, its `append` returns it.
    if modules.is_module(receiver):
        return modules.call_method(run, receiver, name, call)
    if receiver.kind.native == optimizers.OPTIMIZER:
        return optimizers.call_method(run, receiver, name, call)
    if receiver.kind.native == library.DISTRIBUTION:
        return library.call_distribution(run, receiver, name, call)
    if receiver.kind.native == optimizers.SCALER:
        return optimizers.call_scaler(run, name, call)
    if receiver.kind.native == custom.CONTEXT and name == "save_for_backward":
        return run.heap.bind(receiver.names, custom.SAVED, call.args)
    if name == "__init__":
        return None
    return run.unknown(receiver, *call.values())
