"""The tracker of real training. It stands aside for work that records no graph, and for good once its stint is over."""

from __future__ import annotations

import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch

from ... import places, torch_api
from ...log.history import tensors_in
from ...observer import ARGUMENT_DEPTH
from ...patches import Patches
from ...tracing.tracker import Tracker
from .callers import TRACE_NOTHING, call_as_program
from .detours import Detours

# After this many operations in a row that need no gradient, the program is preparing data, acting or evaluating.
MOST_IDLE = 2000
MOST_CALLS_TOO_LATE = 500


class LiveTracker(Tracker):
    idle = 0
    calls_too_late = 0
    patches: Detours
    check_budget: Callable[[], None]

    def install(self, patches: Patches) -> None:
        super().install(patches)
        torch_api.keep_fast_paths(patches, self)

    def __exit__(self, *_: Any) -> None:
        """A stint may end anywhere, so the program's own modes may lie on top."""
        torch_api.remove_mode(self)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch_api.is_compiling():
            return func(*args, **kwargs)
        func = torch_api.dispatcher(func, sys._getframe(1))
        if not self.patches.is_undone:
            self.check_budget()
        if self.patches.is_undone:
            self._leave_after(sys._getframe(1))
        # Other types than tensors, such as fx's proxies, have no values.
        elif self.patches.is_on() and all(issubclass(kind, torch.Tensor) for kind in types):
            return self.patches.shield.call(self._trace, func, args, kwargs)
        return call_as_program(func, args, kwargs)

    def _trace(self, func: Any, /, *args: Any, **kwargs: Any) -> None:
        self._count_idle(args, kwargs)
        if not self.is_idle:
            self._see(func, args, kwargs)

    def _count_idle(self, args: Any, kwargs: Any) -> None:
        if torch.is_grad_enabled():
            tensors = tensors_in([*args, *kwargs.values()], ARGUMENT_DEPTH)
            if any(tensor.requires_grad for tensor in tensors):
                self.idle = 0
        # An optimizer with many weights makes many operations, and so does clearing their gradients by hand.
        self.idle += not self.is_stepping and self.recorder.nested_leaves is None

    @property
    def is_idle(self) -> bool:
        return self.idle > MOST_IDLE + len(self.recorder.owners) * 16

    def _leave_after(self, caller: FrameType) -> None:
        """torch takes a mode off its stack while it runs, and then puts it back, so a mode cannot remove itself.

        A loop may call nothing else of the probe's. Python's own tracing does, at the next line or return of a frame.
        """
        self.calls_too_late += 1
        if caller.f_code.co_name == torch_api.DISPATCH:
            frame = caller.f_back
        elif self.calls_too_late > MOST_CALLS_TOO_LATE:
            # The last resort, since tracing may leave a copy of its variables on a frame until that ends.
            frame = next(places.user_frames(), None)
        else:
            return
        if frame is None or sys.gettrace() is not None:
            return

        def leave(frame: FrameType, event: str, argument: Any) -> None:
            if sys.gettrace() is TRACE_NOTHING:
                sys.settrace(None)
            frame.f_trace = None
            torch_api.remove_mode(self)

        frame.f_trace = leave
        sys.settrace(TRACE_NOTHING)


def remove_spent_trackers() -> None:
    """Those whose stint ended while they were running."""
    for mode in torch_api.open_modes():
        if type(mode) is LiveTracker and mode.patches.is_undone:
            torch_api.remove_mode(mode)
