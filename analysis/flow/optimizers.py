"""Optimizers and scalers, and the calls of a training loop that go into the log."""

import ast

from ...probe.torch_facts import CLIPPERS
from . import autograd
from .containers import known_members
from .evidence import Action
from .graph import AbstractTensor
from .machine import Machine
from .values import UNKNOWN, Arguments, External, GradMode, Instance, Method, Table, Value, certain_members

OPTIMIZER = "Optimizer"
SCALER = "GradScaler"
SCALERS = ("torch.GradScaler", "torch.amp.GradScaler", "torch.cuda.amp.GradScaler", "torch.cpu.amp.GradScaler")
CHECKPOINT = "torch.utils.checkpoint.checkpoint"
# By its name, a method says what it does even where its owner is unknown.
METHODS: dict[str, Action] = {
    "backward": "backward",
    "zero_grad": "clear",
    "scale": "scale",
    "unscale_": "unscale",
    "step": "step",
}
FUNCTIONS: dict[str, Action] = {
    "torch.autograd.backward": "backward",
    "torch.autograd.grad": "unknown",
    CHECKPOINT: "checkpoint",
    **{f"torch.nn.utils.{module}{name}": "clip" for module in ("", "clip_grad.") for name in CLIPPERS},
}


def is_optimizer_class(qualified: str) -> bool:
    module, _, name = qualified.rpartition(".")
    return module in ("torch.optim", f"torch.optim.{name.lower()}")


def note_call(run: Machine, node: ast.Call, owner: Value, callee: Value, call: Arguments) -> None:
    """A function of the project is no event, whatever its name. What it does is."""
    action = None
    if isinstance(callee, External):
        action = FUNCTIONS.get(callee.name)
    elif isinstance(callee, Method):
        action, owner = METHODS.get(callee.name), callee.receiver
    elif callee is UNKNOWN and isinstance(node.func, ast.Attribute):
        action = METHODS.get(node.func.attr)
    if action:
        run.note(action, node, owner, call)


def new_scaler(run: Machine) -> Instance:
    scaler = run.new_native(SCALER)
    run.note("build", run.node, scaler)
    return scaler


def new_optimizer(run: Machine, call: Arguments) -> Value:
    # A fused step leaves version counters alone.
    if call.keywords.keys() & {"fused", "differentiable"}:
        return run.unknown(*call.values())

    # `params` lists either groups or the parameters of a single group.
    params = known_members(run, call.get(0, "params", UNKNOWN))
    given_groups = _known_groups(params.members)
    lists = [known_members(run, group.entries.get("params", UNKNOWN)) for group in given_groups]
    groups = []
    for members, partial in lists or [params]:
        groups.append(run.new_table({"params": run.new_list(members, partial), "lr": UNKNOWN}))
    may_have_more = bool(given_groups) and params.partial
    optimizer = run.new_native(OPTIMIZER, {"param_groups": run.new_list(groups, may_have_more)})
    run.note("build", run.node, optimizer, call)
    return optimizer


def call_method(run: Machine, optimizer: Instance, name: str, call: Arguments) -> Value:
    if name == "zero_grad":
        for tensor in _parameters(run, optimizer):
            run.heap.set(tensor, "has_grad", False)
    elif name == "step" and not call.values():
        for tensor in _parameters(run, optimizer):
            if tensor.has_grad and not tensor.escaped:
                autograd.bump(run, tensor, by_step=True)
    elif name == "step" and len(call.values()) == 1:
        with run.under(GradMode({"grad": True})):
            run.call(call.values()[0], Arguments())
        return run.unknown(optimizer, *call.values())  # It may call the closure again.
    elif name not in ("state_dict", "load_state_dict"):
        return run.unknown(optimizer, *call.values())
    return UNKNOWN


def call_scaler(run: Machine, name: str, call: Arguments) -> Value:
    first = call.args[0] if call.args else UNKNOWN
    if name == "scale" and isinstance(first, AbstractTensor):
        # A scaler that is switched off returns the loss itself.
        return autograd.view_or_copy(run, first)
    if name == "step" and call.args:
        return run.call(run.attribute(first, "step"), Arguments(call.args[1:], call.keywords))
    if name in ("unscale_", "update"):
        return UNKNOWN
    return run.unknown(*call.values())


def _parameters(run: Machine, optimizer: Instance) -> list[AbstractTensor]:
    found = []
    for group in _known_groups(certain_members(optimizer.names["param_groups"])):
        found += certain_members(group.entries.get("params"))
    run.heap.spend(len(found))
    return [member for member in found if isinstance(member, AbstractTensor)]


def _known_groups(members: tuple[Value, ...]) -> list[Table]:
    return [member for member in members if isinstance(member, Table) and not member.escaped]
