"""Runs a program that names CUDA on a machine without it. The source on disk is not touched."""

from __future__ import annotations

import ast
import re
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from .. import torch_api
from ..patches import Patches

# Not plain "cpu": a move to the GPU makes a copy, and so does a move to this. Without the copy, a staging buffer
# that the program reuses would look like a fault.
STAND_IN = "cpu:0"
CUDA = re.compile(r"cuda(:\d+)?")
# `torch.cuda` functions that need a GPU, and what they give without one.
NO_OPS = {"synchronize": None, "set_device": None, "reset_peak_memory_stats": None, "current_device": STAND_IN}
TAKE_A_DEVICE_TYPE = ("autocast", "GradScaler", "startswith")
# A DistributedDataParallel on the CPU takes no devices.
GPU_KEYWORDS = ("device_ids", "output_device")


class _Rewriter(ast.NodeTransformer):
    """Dynamo reads device names off the code, before any mode can change them."""

    def visit_Constant(self, node: ast.Constant) -> ast.AST:
        if node.value == "nccl":
            node.value = "gloo"
        elif isinstance(node.value, str) and CUDA.fullmatch(node.value):
            node.value = STAND_IN
        return node

    def visit_JoinedStr(self, node: ast.JoinedStr) -> ast.AST:
        if _starts_with(node.values, "cuda:"):
            return _constant(STAND_IN, node)
        return node

    def visit_Compare(self, node: ast.Compare) -> ast.AST:
        # `device.type == "cuda"` asks a question, and gets a true answer.
        has_constant = any(isinstance(side, ast.Constant) for side in (node.left, *node.comparators))
        if has_constant and "cuda()" not in ast.unparse(node):
            return node
        return self.generic_visit(node)

    def visit_Call(self, node: ast.Call) -> ast.AST:
        function = node.func
        name = getattr(function, "attr", None) or getattr(function, "id", "")
        if name in TAKE_A_DEVICE_TYPE:
            return node
        if _needs_a_gpu(function):
            return _constant(NO_OPS[name], node)

        self.generic_visit(node)
        if isinstance(function, ast.Attribute) and name == "cuda":
            function.attr = "to"
            node.args = [_constant(STAND_IN, node)]
            node.keywords = []
        elif name == "device" and _starts_with(node.args, STAND_IN):
            # The stand-in has an index, and `torch.device` refuses a second.
            node.args = node.args[:1]
            node.keywords = []
        node.keywords = [keyword for keyword in node.keywords if keyword.arg not in GPU_KEYWORDS]
        return node


def _needs_a_gpu(function: ast.expr) -> bool:
    if not isinstance(function, ast.Attribute):
        return False
    return function.attr in NO_OPS and ast.unparse(function.value).endswith("cuda")


def _starts_with(nodes: list[ast.expr], text: str) -> bool:
    return bool(nodes) and getattr(nodes[0], "value", None) == text


def _constant(value: str | None, replaced: ast.expr) -> ast.expr:
    return ast.copy_location(ast.Constant(value), replaced)


def rewrite(tree: ast.Module, path: str) -> ast.Module:
    return _Rewriter().visit(tree)


class CudaOnCpu(TorchFunctionMode):
    """For the device names that come from arguments, settings and libraries."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = dict(kwargs or {})
        if func is torch.Tensor.cuda:
            return args[0].to(STAND_IN)
        if func is torch.Tensor.pin_memory:
            return args[0].clone()
        if func is torch.Tensor.to and len(args) > 1:
            args = (args[0], _on_cpu(args[1]), *args[2:])
        if "device" in kwargs:
            kwargs["device"] = _on_cpu(kwargs["device"])
        return func(*args, **kwargs)


def _on_cpu(device: Any) -> Any:
    is_cuda = isinstance(device, (str, torch.device)) and str(device).startswith("cuda")
    is_gpu_number = type(device) is int
    return STAND_IN if is_cuda or is_gpu_number else device


def install(patches: Patches) -> None:
    patches.enter(CudaOnCpu())
    torch_api.load_cuda_checkpoints_in_place(patches)
