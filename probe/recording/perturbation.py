"""Moves parameters on purpose: by a rounding error, along a direction for finite differences, or back after a step."""

from __future__ import annotations

import torch

from .. import torch_api
from ..patches import Patches
from ..protocol import Plan, Record, Slope


class Perturbation:
    def __init__(self, plan: Plan, record: Record) -> None:
        self.jitter = plan["jitter"]
        self.nudge = plan["nudge"]
        self.record = record
        self.undoes_steps = "undo-steps" in plan["aids"]
        # A generator of its own leaves the program's random stream alone.
        self.generator = torch.Generator(device="cpu").manual_seed(0)
        self.directions: dict[torch.Tensor, torch.Tensor] = {}
        self.before: list[torch.Tensor] = []  # the weights before the step under way
        self.losses: list[float | None] = []  # since the last step of any optimizer
        self.is_nudged = False
        self.is_alone = True  # whether no optimizer has stepped since the nudge

    def install(self, patches: Patches) -> None:
        if self.undoes_steps:
            # A scale follows the gradients, and the losses must not.
            torch_api.disable_grad_scalers(patches)

    def adopt(self, optimizer: int, parameters: list[torch.Tensor]) -> None:
        """Takes the parameters of a new group."""
        is_to_nudge = self.nudge is not None and self.nudge["optimizer"] == optimizer
        if not (self.jitter or is_to_nudge):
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
        if self.jitter:
            weights.mul_(1 + direction.sign() * torch.finfo(parameter.dtype).eps)
        elif self.nudge and self.nudge["step"] == 1:
            # Any later nudge follows the step before it.
            self._move(parameter, self.nudge["size"])

    def note_loss(self, loss: float | None) -> None:
        if self.nudge:
            self.losses.append(loss)

    def before_step(self, optimizer: int, step: int, parameters: list[torch.Tensor]) -> None:
        if self.undoes_steps:
            self.before = [parameter.detach().clone() for parameter in parameters]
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
        for parameter, weights in zip(parameters, self.before):
            parameter.data.copy_(weights)
        if self.nudge and self._is_nudged_step(optimizer, step + 1):
            for parameter in self.directions:
                self._move(parameter, self.nudge["size"])

    def _move(self, parameter: torch.Tensor, size: float) -> None:
        self.is_nudged = True
        if parameter.requires_grad:
            _own(parameter).add_(self.directions[parameter], alpha=size)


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
