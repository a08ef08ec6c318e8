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


def make_repeatable() -> None:
    # Ranks that set no seed draw different numbers, and still do.
    seed = int(os.environ.get("RANK", "0") or 0)
    random.seed(seed)
    torch.manual_seed(seed)
    if find_spec("numpy"):
        numpy_random: Any = import_module("numpy.random")
        numpy_random.seed(seed)
        numpy_random.default_rng = _seeded(numpy_random.default_rng, seed)
    torch_api.keep_random_streams()
    torch.backends.cudnn.deterministic = True
    if os.environ.get("SAFEGRAD_CUDA"):
        torch.use_deterministic_algorithms(True, warn_only=True)


def _seeded(make_generator: Callable[..., Any], base: int) -> Callable[..., Any]:
    seeds = itertools.count(base * 1_000_000)

    @functools.wraps(make_generator)
    def seeded(seed: Any = None) -> Any:
        return make_generator(next(seeds) if seed is None else seed)

    return seeded
