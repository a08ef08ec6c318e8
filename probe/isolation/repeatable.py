"""Makes two runs of a program that sets no seed draw the same numbers."""

from __future__ import annotations

import functools
import itertools
import os
import random
from collections.abc import Callable
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import torch

from .. import torch_api
from ..patches import Patches

SEEDS_PER_RANK = 1_000_000


def make_repeatable(patches: Patches, determinism: str) -> None:
    # Ranks that set no seed draw different numbers, and still do.
    seed = int(os.environ.get("RANK", "0") or 0)
    random.seed(seed)
    torch.manual_seed(seed)
    if find_spec("numpy"):
        numpy_random: Any = import_module("numpy.random")
        numpy_random.seed(seed)
        patches.replace(numpy_random, "default_rng", _seeded(numpy_random.default_rng, seed))

    torch_api.keep_random_streams(patches)
    torch_api.pin_cudnn(patches, "deterministic", True)
    # Benchmarking picks the fastest algorithm, which need not be the same in two runs.
    torch_api.pin_cudnn(patches, "benchmark", False)
    if determinism != "off":
        _ask_for_determinism(patches, only_warns=determinism == "warn")


def _ask_for_determinism(patches: Patches, only_warns: bool) -> None:
    """The program may ask for more, and not for less. Some kernels, such as attention's backward, heed only errors."""
    use = torch.use_deterministic_algorithms
    was_on = torch.are_deterministic_algorithms_enabled()
    only_warned = torch.is_deterministic_algorithms_warn_only_enabled()
    patches.on_undo(lambda: use(was_on, warn_only=only_warned))
    use(True, warn_only=only_warns)
    torch_api.leave_memory_unfilled(patches)

    @functools.wraps(use)
    def use_at_least(mode: bool, *, warn_only: bool = False) -> None:
        use(True, warn_only=only_warns and (warn_only or not mode))

    @functools.wraps(torch.set_deterministic_debug_mode)
    def set_at_least(debug_mode: int | str) -> None:
        use_at_least(debug_mode in (2, "error"))

    patches.replace(torch, "use_deterministic_algorithms", use_at_least)
    patches.replace(torch, "set_deterministic_debug_mode", set_at_least)


def _seeded(make_generator: Callable[..., Any], rank: int) -> Callable[..., Any]:
    """A generator that is given no seed would take one from the operating system."""
    seeds = itertools.count(rank * SEEDS_PER_RANK)

    @functools.wraps(make_generator)
    def seeded(seed: Any = None) -> Any:
        return make_generator(next(seeds) if seed is None else seed)

    return seeded
