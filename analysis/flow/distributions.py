"""`torch.distributions`: densities and reparameterised samples lead to the parameters."""

from . import autograd
from .graph import AbstractStorage, AbstractTensor
from .machine import Machine
from .operations import PASS_THROUGH, OpModel
from .values import UNKNOWN, Arguments, Instance, Value

DISTRIBUTION = "Distribution"
PARAMETERS = "<parameters>"
DISTRIBUTIONS = {"Normal", "Categorical", "Bernoulli"}


def new_distribution(run: Machine, call: Arguments) -> Instance:
    held = tuple(_as_it_is_now(run, value) for value in call.values())
    return run.new_native(DISTRIBUTION, {PARAMETERS: held})


def call_method(run: Machine, distribution: Instance, name: str, call: Arguments) -> Value:
    held = distribution.names[PARAMETERS]
    if name == "log_prob":
        return autograd.apply(run, OpModel(), held, call.values())
    if name == "rsample":
        return autograd.apply(run, PASS_THROUGH, held)
    return autograd.fresh(run) if name == "sample" else UNKNOWN


def _as_it_is_now(run: Machine, value: Value) -> Value:
    """A distribution may hold the tensor or one derived from it. Only the present graph is sure."""
    if isinstance(value, AbstractTensor) and value.graph and run.recording:
        return AbstractTensor(AbstractStorage(), run.here(), True, value.graph)
    return UNKNOWN
