"""CUDA graphs. A step that is captured does nothing, and takes place at each replay."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch

from ..patches import Patches


class Captures:
    def __init__(self, replay_steps: Callable[[list[Any], Callable[[], None]], None]) -> None:
        """`replay_steps` gets the optimizers whose steps a graph holds, and the function that replays it."""
        self.replay_steps = replay_steps
        self.optimizers: list[Any] = []  # those that have stepped during the capture under way
        self.graphs: weakref.WeakKeyDictionary[Any, list[Any]] = weakref.WeakKeyDictionary()

    def install(self, patches: Patches) -> None:
        kind = torch.cuda.CUDAGraph
        end, replay = kind.capture_end, kind.replay

        @functools.wraps(end)
        def watched_end(graph: Any) -> None:
            self.graphs[graph], self.optimizers = self.optimizers, []
            end(graph)

        @functools.wraps(replay)
        def watched_replay(graph: Any) -> None:
            if optimizers := self.graphs.get(graph):
                self.replay_steps(optimizers, functools.partial(replay, graph))
            else:
                replay(graph)

        patches.replace(kind, "capture_end", watched_end)
        patches.replace(kind, "replay", watched_replay)
