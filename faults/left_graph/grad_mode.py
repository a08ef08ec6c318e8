"""Follows why grad mode is off: for a block, or by a switch that nothing has turned back."""

from __future__ import annotations

from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from ...probe import places, torch_api
from ...probe.patches import Patches
from ...probe.protocol import Place


class GradMode:
    def __init__(self) -> None:
        # The shadows that were made outside any block, and then in each open one.
        self.scopes: list[Any] = [WeakIdKeyDictionary()]
        self.switch: places.Frames = ()  # the last that turned grad mode off
        self.turning_on: set[Place | None] = set()

    @property
    def left_off_at(self) -> places.Frames:
        """The switch that keeps grad mode off now, if one does."""
        if torch.is_grad_enabled() or len(self.scopes) > 1:
            return ()
        # One that has also turned it on, as `set_grad_enabled(phase == "train")` does, is off on purpose.
        if places.innermost(self.switch) in self.turning_on:
            return ()
        return self.switch

    def install(self, patches: Patches) -> None:
        switch = torch.set_grad_enabled
        torch_api.call_before(patches, switch, "__init__", self._note_switch)
        for block in (torch.no_grad, switch):
            torch_api.call_before(patches, block, "__enter__", self._open)
            torch_api.call_after(patches, block, "__exit__", self._close)

    def _note_switch(self, _: Any, mode: bool) -> None:
        # torch's own blocks use the switch too.
        if not places.is_users(places.caller().f_code.co_filename):
            return
        frames = places.here()
        if mode:
            self.turning_on.add(places.innermost(frames))
        elif torch.is_grad_enabled():
            self.switch = frames

    def _open(self, _: Any) -> None:
        self.scopes.append(WeakIdKeyDictionary())

    def _close(self, *_: Any) -> None:
        # The block may be older than the probe.
        if len(self.scopes) > 1:
            self.scopes.pop()
