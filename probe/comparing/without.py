"""Takes compilation, checkpointing or autocast out of a program, before it is imported."""

from __future__ import annotations

import functools
import inspect
import sys
from collections.abc import Callable
from typing import Any

import torch
import torch.utils.checkpoint

from .. import places, torch_api
from ..patches import Patches
from ..peeking import attributes_of
from .format import Configuration, Feature

NoteUse = Callable[[], None]


def remove(patches: Patches, features: list[Feature], found: Configuration) -> None:
    def note_use(feature: Feature) -> None:
        if not torch_api.is_compiling() and feature not in found["removed"]:
            found["removed"][feature] = places.resolve(places.here())

    for feature in features:
        if feature in REMOVERS:
            REMOVERS[feature](patches, functools.partial(note_use, feature))


def _compile(patches: Patches, note_use: NoteUse) -> None:
    def compile_nothing(model: Any = None, **options: Any) -> Any:
        if model is None:
            return functools.partial(compile_nothing, **options)
        if options.get("disable"):
            return model
        note_use()
        # The program may count on `_orig_mod`, as the names in its checkpoints do.
        return torch_api.compiled_module(model, lambda call: call) if isinstance(model, torch.nn.Module) else model

    patches.replace(torch, "compile", compile_nothing)


def _checkpoint(patches: Patches, note_use: NoteUse) -> None:
    checkpoint = torch.utils.checkpoint.checkpoint
    own_options = {*inspect.signature(checkpoint).parameters, "preserve_rng_state"} - {"args", "kwargs"}

    @functools.wraps(checkpoint)
    def call_directly(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        note_use()
        return function(*args, **{name: value for name, value in kwargs.items() if name not in own_options})

    # Parts of torch have imported it already, as `checkpoint_wrapper` has.
    for module in [module for name, module in sys.modules.items() if name.startswith("torch.")]:
        for name in [name for name, member in attributes_of(module).items() if member is checkpoint]:
            patches.replace(module, name, call_directly)


def _autocast(patches: Patches, note_use: NoteUse) -> None:
    def switched_off(initialise: Any, /, *args: Any, **kwargs: Any) -> None:
        call = inspect.signature(initialise).bind(*args, **kwargs)
        if call.arguments.get("enabled", True):
            note_use()
        call.arguments["enabled"] = False
        initialise(*call.args, **call.kwargs)

    patches.wrap(torch.autocast, "__init__", switched_off)


# CUDA is taken out by the environment, as under `--device cpu`.
REMOVERS = {"compile": _compile, "checkpoint": _checkpoint, "autocast": _autocast}
