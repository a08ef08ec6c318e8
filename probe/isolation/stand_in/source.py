"""Renames the GPUs in a module's syntax tree, for code that no mode sees: compiled code, and that of a backward."""

from __future__ import annotations

import ast
import re

from .placement import CURRENT

CUDA = re.compile(r"cuda(?::(\d+))?")
# These take "cuda" as a word, and not as a place for a tensor.
TAKE_A_DEVICE_TYPE = ("autocast", "GradScaler", "startswith", "custom_fwd", "custom_bwd")
# A DistributedDataParallel on the CPU takes no devices.
GPU_KEYWORDS = ("device_ids", "output_device", "device_id")


class _Rewriter(ast.NodeTransformer):
    def visit_Constant(self, node: ast.Constant) -> ast.AST:
        if node.value == "nccl":
            node.value = "gloo"
        elif isinstance(node.value, str) and (name := CUDA.fullmatch(node.value)):
            node.value = f"cpu:{name[1] or CURRENT}"
        return node

    def visit_JoinedStr(self, node: ast.JoinedStr) -> ast.AST:
        _rename_first(node.values, "cuda:", "cpu:")
        return node

    def visit_Compare(self, node: ast.Compare) -> ast.AST:
        # `device.type == "cuda"` asks a question, and gets a true answer.
        has_constant = any(isinstance(side, ast.Constant) for side in (node.left, *node.comparators))
        return node if has_constant else self.generic_visit(node)

    def visit_keyword(self, node: ast.keyword) -> ast.AST:
        # argparse compares its choices with the command line.
        if node.arg == "choices" and isinstance(node.value, (ast.List, ast.Tuple)):
            return node
        # numba's `@vectorize(target="cuda")` takes no index.
        if node.arg == "target":
            _rename_first([node.value], "cuda", "cpu")
        return self.generic_visit(node)

    def visit_Call(self, node: ast.Call) -> ast.AST:
        name = getattr(node.func, "attr", None) or getattr(node.func, "id", "")
        if name in TAKE_A_DEVICE_TYPE:
            return node
        if name == "device" and len(node.args) + len(node.keywords) > 1:
            # It has an index already, and `torch.device` refuses a second.
            _rename_first(node.args, "cuda", "cpu")
        node.keywords = [keyword for keyword in node.keywords if keyword.arg not in GPU_KEYWORDS]
        return self.generic_visit(node)


def _rename_first(nodes: list[ast.expr], old: str, new: str) -> None:
    for first in nodes[:1]:
        if isinstance(first, ast.Constant) and first.value == old:
            first.value = new


def rewrite(tree: ast.Module, path: str) -> ast.Module:
    return _Rewriter().visit(tree)
