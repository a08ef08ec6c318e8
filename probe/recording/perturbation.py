"""Moves parameters on purpose: by a rounding error, along a direction, or by the gradients of another run."""

from __future__ import annotations

import os
from collections.abc import Callable

import torch

from .. import torch_api
from ..patches import Patches
from ..protocol import Jitter, Nudge, Plan, Record, Slope, steps_before
from .sketch import hashes

SIGN_BIT = 8  # the bits below it sort the elements: see `comparing.weights`


class Perturbation:
    def __init__(self, plan: Plan, record: Record) -> None:
        nudge = plan["nudge"]
        self.nudge = nudge and Nudge({**nudge, "step": nudge["step"] - steps_before(plan)})
        self.record = record
        self.exchange = Exchange(plan, record)
        # A generator of its own leaves the program's random stream alone.
        self.generator = torch.Generator(device="cpu").manual_seed(0)
        self.directions: dict[torch.Tensor, torch.Tensor] = {}
        self.losses: list[float | None] = []  # since the last step of any optimizer
        self.is_nudged = False
        self.is_alone = True  # whether no optimizer has stepped since the nudge

    def adopt(self, optimizer: int, parameters: list[torch.Tensor]) -> None:
        """Takes the parameters of a new group."""
        self.exchange.adopt(parameters)
        if self.nudge is None or self.nudge["optimizer"] != optimizer:
            return
        with torch_api.unobserved():
            for parameter in parameters:
                if parameter not in self.directions and _can_move(parameter):
                    self._adopt(parameter)

    def _adopt(self, parameter: torch.Tensor) -> None:
        weights = _own(parameter)
        drawn = torch.randn(weights.shape, generator=self.generator, device="cpu")
        direction = drawn.to(weights)
        self.directions[parameter] = direction
        if self.nudge and self.nudge["step"] == 1:
            # Any later nudge follows the step before it.
            self._move(parameter, self.nudge["size"])

    def note_loss(self, loss: float | None) -> None:
        """After each backward that accumulates."""
        self.exchange.after_backward()
        if self.nudge:
            self.losses.append(loss)

    def before_step(self, optimizer: int, step: int, parameters: list[torch.Tensor]) -> None:
        self.exchange.before_step()
        self.measure(optimizer, step, parameters)

    def measure(self, optimizer: int, step: int, parameters: list[torch.Tensor]) -> None:
        if not self._is_nudged_step(optimizer, step):
            return
        slopes = []
        for parameter in parameters:
            if parameter in self.directions and parameter.grad is not None:
                slopes.append(_along(parameter.grad, self.directions[parameter]))
        gradient = sum(slope for [slope] in torch_api.fetch(slopes))
        self.record["slope"] = Slope(losses=self.losses, gradient=gradient, is_alone=self.is_alone)

    def _is_nudged_step(self, optimizer: int, step: int) -> bool:
        if not self.nudge:
            return False
        return optimizer == self.nudge["optimizer"] and step == self.nudge["step"]

    def after_step(self, optimizer: int, step: int, parameters: list[torch.Tensor]) -> None:
        self.losses = []
        self.is_alone = self.is_alone and not self.is_nudged
        self.exchange.after_step()
        if self.nudge and self._is_nudged_step(optimizer, step + 1):
            for parameter in self.directions:
                self._move(parameter, self.nudge["size"])

    def _move(self, parameter: torch.Tensor, size: float) -> None:
        self.is_nudged = True
        if parameter.requires_grad:
            _own(parameter).add_(self.directions[parameter], alpha=size)


class Jittering:
    """Each element goes up or down by a hash of its value, so two layouts of the same weights get the same jitter."""

    def __init__(self, plan: Plan, before_moving: Callable[[torch.Tensor], None]) -> None:
        self.is_wanted = plan["jitter"] is not None
        self.size, self.after = plan["jitter"] or Jitter()
        self.is_replay = plan["start"] is not None
        self.before_moving = before_moving
        self.versions: dict[torch.Tensor, int] = {}  # of the weights that were moved

    def install(self, patches: Patches) -> None:
        if self.is_wanted and not self.is_replay:
            torch_api.call_after(patches, torch.nn.Module, "load_state_dict", self._after_loading)

    def _after_loading(self, _: torch.nn.Module) -> None:
        """A program may build its optimizer first, and then load the weights."""
        if not any(weight.grad is not None for weight in self.versions):
            self._move([weight for weight, version in self.versions.items() if torch_api.version(weight) != version])

    def note_restored(self) -> None:
        """The weights of a saved step have taken the place of those that were moved."""
        self._move(list(self.versions))

    def reach(self, iteration: int, weights: list[torch.Tensor]) -> None:
        """Called with 0 for each new group, and then after each step."""
        if self.is_wanted and iteration == self.after:
            self._move([weight for weight in weights if weight not in self.versions])

    def _move(self, weights: list[torch.Tensor]) -> None:
        with torch_api.unobserved():
            for weight in filter(_can_move, weights):
                self.before_moving(weight)
                values = _own(weight)
                signs = (hashes(values) >> SIGN_BIT & 1) * 2 - 1
                values.mul_(1 + signs.to(values.dtype) * max(self.size, torch.finfo(values.dtype).eps))
                self.versions[weight] = torch_api.version(weight)


class Exchange:
    """Hands one run's gradients to another, so that a program whose loss has no graph still trains.

    Each backward leaves a file. It goes by the steps before it, and by its number since the last of them.
    """

    def __init__(self, plan: Plan, record: Record) -> None:
        self.keeps = "keep-gradients" in plan["interventions"]
        self.takes = "take-gradients" in plan["interventions"]
        self.folder = plan["gradients"]
        self.window = plan["window"]
        self.record = record
        self.weights: dict[int, torch.Tensor] = {}  # by id, in the order in which optimizers got them
        self.steps = 0
        self.backwards = 0

    def adopt(self, parameters: list[torch.Tensor]) -> None:
        if self.keeps or self.takes:
            self.weights.update((id(parameter), parameter) for parameter in parameters)

    def after_backward(self) -> None:
        if self.keeps and self.record["iterations"] >= self.window:
            self._keep()
        if self.takes:
            self._take()

    def before_step(self) -> None:
        """A patch may have split a backward in two."""
        while self.takes and self.backwards and self._take():
            pass

    def after_step(self) -> None:
        self.steps += 1
        self.backwards = 0

    def _next_path(self) -> str:
        return os.path.join(self.folder, f"{self.steps}-{self.backwards}")

    def _keep(self) -> None:
        gradients = [None if weight.grad is None else weight.grad.detach() for weight in self.weights.values()]
        os.makedirs(self.folder, exist_ok=True)
        with open(self._next_path(), "wb") as stream:
            # `torch.save` is watched, as a way for values to leave torch.
            torch.serialization.save(gradients, stream)
        self.backwards += 1

    def _take(self) -> bool:
        """False if the other run had no further backward before this step."""
        if not os.path.exists(self._next_path()):
            return False
        with open(self._next_path(), "rb") as stream:
            gradients = torch.serialization.load(stream, weights_only=False)
        for weight, gradient in zip(self.weights.values(), gradients):
            if gradient is None or (gradient.shape, gradient.dtype) == (weight.shape, weight.dtype):
                weight.grad = gradient
        self.backwards += 1
        return True


def _own(tensor: torch.Tensor) -> torch.Tensor:
    """Its values in this process, out of autograd's sight."""
    return torch_api.parts(tensor.detach())[0].data


def _along(gradient: torch.Tensor, direction: torch.Tensor) -> torch.Tensor:
    if gradient.is_sparse:
        # As that of a sparse embedding.
        gradient = gradient.coalesce()
        direction = direction[tuple(gradient.indices())]
    return (_own(gradient) * direction).sum()


def _can_move(parameter: torch.Tensor) -> bool:
    if torch_api.is_lazy(parameter) or torch_api.is_sparse(parameter):
        return False
    return _own(parameter).is_floating_point()
