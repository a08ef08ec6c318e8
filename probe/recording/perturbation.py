"""Moves parameters on purpose: by a rounding error, along a direction for finite differences, or back after a step."""

from __future__ import annotations

import torch

from .. import torch_api
from ..protocol import Plan, Record, Slope


class Perturbation:
    def __init__(self, plan: Plan, record: Record) -> None:
        self.jitter, self.nudge, self.record = plan["jitter"], plan["nudge"], record
        self.is_frozen = "undo-steps" in plan["aids"]
        self.generator = torch.Generator(device="cpu").manual_seed(0)
        self.directions: dict[torch.Tensor, torch.Tensor] = {}
        self.before: list[torch.Tensor] = []  # the weights before the step under way
        self.losses: list[float | None] = []  # since the last step of any optimizer
        self.is_nudged, self.is_alone = False, True

    def adopt(self, optimizer: int, parameters: list[torch.Tensor]) -> None:
        """Takes the parameters of a new group."""
        is_to_nudge = self.nudge is not None and self.nudge["optimizer"] == optimizer
        if not (self.jitter or is_to_nudge):
            return
        with torch_api.unobserved():
            for parameter in parameters:
                if parameter in self.directions or not parameter.is_floating_point() or torch_api.is_lazy(parameter):
                    continue
                direction = torch.randn(parameter.shape, generator=self.generator, device="cpu").to(parameter)
                self.directions[parameter] = direction
                if self.jitter:
                    parameter.data.mul_(1 + direction.sign() * torch.finfo(parameter.dtype).eps)
                elif self.nudge and self.nudge["step"] == 1:
                    self._move(parameter, self.nudge["size"])

    def before_step(self, optimizer: int, step: int, parameters: list[torch.Tensor]) -> None:
        if self.is_frozen:
            self.before = [parameter.detach().clone() for parameter in parameters]
        self.measure(optimizer, step, parameters)

    def measure(self, optimizer: int, step: int, parameters: list[torch.Tensor]) -> None:
        if self.nudge and (optimizer, step) == (self.nudge["optimizer"], self.nudge["step"]):
            moved = [p for p in parameters if p in self.directions and p.grad is not None]
            gradient = sum(float((p.grad * self.directions[p]).sum()) for p in moved)  # pyright: ignore
            self.record["slope"] = Slope(losses=self.losses, gradient=gradient, is_alone=self.is_alone)

    def after_step(self, optimizer: int, step: int, parameters: list[torch.Tensor]) -> None:
        self.losses = []
        self.is_alone = self.is_alone and not self.is_nudged
        for parameter, weights in zip(parameters, self.before):
            parameter.data.copy_(weights)
        if self.nudge and (optimizer, step + 1) == (self.nudge["optimizer"], self.nudge["step"]):
            for parameter in self.directions:
                self._move(parameter, self.nudge["size"])

    def _move(self, parameter: torch.Tensor, size: float) -> None:
        self.is_nudged = True
        if parameter.requires_grad:
            parameter.data.add_(self.directions[parameter], alpha=size)
