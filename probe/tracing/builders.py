"""Remembers where each module got its settings, for a write that they cause, such as `inplace=True`."""

from __future__ import annotations

import sys
from typing import Any

import torch

from .. import places, torch_api
from ..log.history import Operation, append, tensors_in
from ..observer import Call, Observer, Trace
from ..patches import Patches
from ..peeking import attributes_of, variables_of

# An attribute that says where a module was built, or last given `inplace`. Its copies inherit it.
BUILDER = "_safegrad_builder"


class Builders(Observer):
    def __init__(self, trace: Trace) -> None:
        super().__init__(trace)
        # A module holds only the key, since code objects can be neither copied nor pickled.
        self.frames: dict[int, places.Frames] = {}
        self.of_live_modules: torch_api.ByIdentity[places.Frames] = torch_api.ByIdentity()

    def install(self, patches: Patches) -> None:
        torch_api.watch_modules(patches, self._note_module)
        torch_api.watch_buffer_broadcast(patches, self._note_broadcast)

        def watched(assign: Any, module: torch.nn.Module, name: str, value: Any) -> None:
            assign(module, name, value)
            if name == "inplace":
                self._note_module(module)

        patches.wrap(torch.nn.Module, "__setattr__", watched)

    def before_operation(self, call: Call) -> None:
        if call.kwargs.get("inplace") or call.operation.name.endswith("_"):
            call.operation.module = self._builder_of_writer()

    def _note_module(self, module: torch.nn.Module) -> None:
        frames = places.here()
        self.frames[id(frames)] = frames
        if self.trace.is_live:
            # The attribute would be saved with the model.
            self.of_live_modules[module] = frames
        else:
            vars(module)[BUILDER] = id(frames)

    def _builder_of(self, module: torch.nn.Module) -> places.Frames:
        return self.of_live_modules.get(module) or self.frames.get(vars(module).get(BUILDER, 0), ())

    def _builder_of_writer(self) -> places.Frames:
        """Looks for a module with `inplace` set, between this operation and the user's code."""
        frame = sys._getframe(1)
        while frame is not None and not places.is_users(frame.f_code.co_filename):
            if frame.f_code.co_name == "forward":
                module: Any = variables_of(frame).get("self")
                if attributes_of(module).get("inplace"):
                    return self._builder_of(module)
            frame = frame.f_back
        return ()

    def _note_broadcast(self, wrapper: Any) -> None:
        """DistributedDataParallel writes to its buffers in C++, where no mode sees it."""
        write = Operation("broadcast", places.here(), module=self._builder_of(wrapper))
        with torch_api.unobserved():
            for _, module in torch_api.modules_in(wrapper):
                for buffer in tensors_in(list(torch_api.own_buffers(module).values())):
                    append(self.history.storage(buffer).writes, write)
