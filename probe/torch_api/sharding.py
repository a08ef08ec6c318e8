"""FSDP2, whose graphs lead to gathered copies of the weights that the optimizer holds."""

from __future__ import annotations

import functools
import weakref
from types import ModuleType
from typing import Any

import torch

from ..imports import after_import
from ..patches import Patches

MODULES = ("torch.distributed.fsdp._fully_shard._fsdp_param", "torch.distributed._composable.fsdp._fsdp_param")
# FSDP's own object for each gathered weight, by that weight's id.
_keepers: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()


def watch_gathering(patches: Patches) -> None:
    for name in MODULES:
        after_import(patches, name, functools.partial(_watch, patches))
    patches.on_undo(_keepers.clear)


def _watch(patches: Patches, module: ModuleType) -> None:
    gather = module.FSDPParam.to_unsharded

    @functools.wraps(gather)
    def watched(keeper: Any) -> None:
        gather(keeper)
        _keepers[id(keeper._unsharded_param)] = keeper

    patches.replace(module.FSDPParam, "to_unsharded", watched)


def trained_as(leaf: torch.Tensor) -> torch.Tensor:
    """The tensor that gets a leaf's gradient in the end: its shard if it is a gathered weight, and else itself."""
    keeper = _keepers.get(id(leaf))
    is_gathered = keeper is not None and getattr(keeper, "_unsharded_param", None) is leaf
    return keeper.sharded_param if keeper is not None and is_gathered else leaf
