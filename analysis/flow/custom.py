"""Subclasses of `torch.autograd.Function`."""

import ast

from . import autograd
from .attributes import defined
from .graph import AbstractNode, AbstractTensor, SavedValue
from .machine import Machine
from .values import MISSING, UNKNOWN, Arguments, Class, GradMode, Instance, UserFunction, Value, members_of

CONTEXT = "Context"
SAVED = "<saved>"  # Where a context keeps what `save_for_backward` was given.


def apply(run: Machine, kind: Class, call: Arguments) -> Value:
    forward = defined(kind, "forward")
    backward = defined(kind, "backward")
    is_known = isinstance(forward, UserFunction) and isinstance(backward, UserFunction)
    takes_context = defined(kind, "setup_context") is MISSING
    if not is_known or not takes_context or call.keywords or run.recording is None:
        return run.unknown(kind, *call.values())

    context = run.new_native(CONTEXT)
    start = run.here()
    with run.under(GradMode({"grad": False})):
        output = run.call(forward, call.after(context))
    # The backward may do anything to what it names, and may run a graph of its own.
    run.heap.escape(backward)
    if context.escaped or not isinstance(output, AbstractTensor) or output.discrete:
        return run.unknown(output)
    inputs = [given for given in call.args if isinstance(given, AbstractTensor)]
    is_view = any(given.storage is output.storage for given in inputs)
    if output.made.time < start.time and not is_view:
        return run.unknown(output)

    result = AbstractTensor(output.storage, run.here(), grad=None, rank=output.rank)
    result.forbidden = is_view and output.requires_grad is not False
    if run.recording and any(given.requires_grad for given in inputs):
        saved = _saved(run, context, backward, output)
        result.grad = True
        edges = autograd.edges_to(inputs)
        result.node = AbstractNode(run.here(), edges, saved, frees=bool(saved), custom=True)
    return result


def _saved(run: Machine, context: Instance, backward: UserFunction, output: AbstractTensor) -> tuple[SavedValue, ...]:
    if not _unpacks_saved(backward):
        return ()
    saved = []
    for tensor in members_of(context.names.get(SAVED, UNKNOWN)) or ():
        if isinstance(tensor, AbstractTensor):
            saved.append(autograd.save(run, tensor, is_result=tensor is output))
    return tuple(saved)


def _unpacks_saved(backward: UserFunction) -> bool:
    """Versions are checked only when `ctx.saved_tensors` is read."""
    if isinstance(backward.node, ast.Lambda):
        return False
    for statement in backward.node.body:
        if not isinstance(statement, ast.Assign):
            continue
        source = statement.value
        if isinstance(source, ast.Subscript):
            source = source.value
        if isinstance(source, ast.Attribute) and source.attr == "saved_tensors":
            return True
    return False
