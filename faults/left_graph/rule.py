"""The rules for values that leave the graph."""

from ...probe.vocabulary import NO_GRAPH, Kind
from ..rule import Family, Rule, Symptom

GRAD_MODE_OFF = Kind("grad-mode-off")
NUMPY = Kind("numpy")
DEEPCOPY = Kind("deepcopy")
# The readings of a loss that is a constant on some batches, and their interventions.
SKIP = "skip"
ZERO = "zero"
# The probe's own words, since torch has one message for every loss without a graph.
GRAD_MODE_ERROR = "has no graph to follow, since grad mode is off"

SG501 = Rule(
    code="SG501",
    name="loss without a graph",
    explanation=(
        "The loss went through `.item()`, `.data`, `torch.tensor` or numpy, and backward has nothing to "
        "follow. The fix keeps it in the graph. Adding `requires_grad=True` hides the error and trains "
        "nothing. Where grad mode is off, as in a line search or after a `set_grad_enabled(False)` that nothing "
        "turns back, the fix turns it on for the lines that are differentiated."
    ),
    before="loss = torch.tensor([net(row).square().sum() for row in x]).mean()\nloss.backward()\nopt.step()\n",
    after="loss = torch.stack([net(row).square().sum() for row in x]).mean()\nloss.backward()\nopt.step()\n",
    symptoms=(
        Symptom(
            NO_GRAPH,
            headline="{} is called on a loss that has no graph",
            located_by=("read",),
            errors=("does not require grad and does not have a grad_fn",),
            intervention="pass-constant-loss",
            codemods=(
                "exits.reconnect",
                "exits.grad_mode",
                "exits.restore_grad_mode",
                "graphs.create_graph",
                "exits.constant_loss",
            ),
            leaves_graph=True,
        ),
        Symptom(
            GRAD_MODE_OFF,
            headline="{} needs a graph, and grad mode is off",
            located_by=("read",),
            errors=(GRAD_MODE_ERROR,),
            intervention="enable-grad",
            codemods=("exits.restore_grad_mode", "exits.enable_grad"),
        ),
    ),
)

SG502 = Rule(
    code="SG502",
    name="tensor with a graph given to numpy or deepcopy",
    explanation=(
        "numpy and `copy.deepcopy` refuse a tensor that has a graph. If the value is only logged or stored, "
        "the fix detaches it. If training depends on it, detaching would lose a gradient, and it has to stay "
        "in torch."
    ),
    before="y = net(x)\nprint(y.numpy())\ny.square().sum().backward()\n",
    after="y = net(x)\nprint(y.detach().numpy())\ny.square().sum().backward()\n",
    symptoms=(
        Symptom(
            NUMPY,
            headline="{} hands numpy a tensor that requires grad",
            located_by=("used",),
            errors=("numpy() on Tensor that requires grad",),
            intervention="sink",
            codemods=("exits.detach_at_exit", "exits.reconnect", "exits.numpy_to_torch"),
            leaves_graph=True,
        ),
        Symptom(
            DEEPCOPY,
            headline="{} copies a tensor that has a graph",
            located_by=("used",),
            errors=("support the deepcopy protocol",),
            intervention="sink",
            codemods=("exits.detach_at_exit", "graphs.detach_state", "graphs.detach_value"),
            leaves_graph=True,
        ),
    ),
)

FAMILY = Family(
    rules=(SG501, SG502),
    readings={
        "sink": "detach the value as it leaves torch",
        "finite-difference": "send gradients along every path from the weights to the loss",
        "enable-grad": "record the graph for a derivative that is taken with grad mode off",
        "skip": "skip the step where the loss is a constant",
        "zero": "step with a zero gradient where the loss is a constant",
    },
)
