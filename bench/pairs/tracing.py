"""Runs a program without safegrad, and saves what it has learnt after each step, for labels.py.

python tracing.py OUTPUT own|float64 nothing|compile|checkpoint|autocast train.py ARGUMENT...
"""

import collections
import contextlib
import io
import os
import runpy
import sys
from pathlib import Path

import torch
import torch.utils.checkpoint
from torch.nn.modules.module import register_module_buffer_registration_hook
from torch.optim.optimizer import register_optimizer_step_post_hook

Trace = list[tuple[int, torch.Tensor]]  # the optimizer's count of steps, and the values after that step


def widen(text: str) -> None:
    """Autocast leaves float64 alone, so that only the program's own casts have to be redirected."""
    torch.set_default_dtype(torch.float64)
    if ".float()" in text:
        torch.Tensor.float = torch.Tensor.double
    if ".to(torch.bfloat16)" in text:
        # torch notes how to save each dtype when it first saves one.
        torch.save(torch.zeros(1), io.BytesIO())
        torch.bfloat16 = torch.float64


def switch_off(feature: str) -> None:
    if feature == "compile":
        torch.compiler.set_stance("force_eager")
    elif feature == "autocast":
        torch.autocast = lambda *_, **__: contextlib.nullcontext()
    elif feature == "checkpoint":
        torch.utils.checkpoint.checkpoint = lambda function, *arguments, **_: function(*arguments)


def watch() -> Trace:
    """The values are sorted, so that they line up however the weights are named, fused or transposed."""
    trace: Trace = []
    counts: collections.Counter[torch.optim.Optimizer] = collections.Counter()
    norms: set[torch.nn.Module] = set()

    def on_buffer(module: torch.nn.Module, name: str, buffer: torch.Tensor | None) -> None:
        if name == "running_var" and buffer is not None:
            norms.add(module)

    def on_step(optimizer: torch.optim.Optimizer, *_: object) -> None:
        tensors = [weight.detach() for group in optimizer.param_groups for weight in group["params"]]
        tensors += [buffer for norm in norms for buffer in (norm.running_mean, norm.running_var)]
        whole = [tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor for tensor in tensors]
        counts[optimizer] += 1
        trace.append((counts[optimizer], torch.cat([tensor.double().flatten() for tensor in whole]).sort().values))

    register_module_buffer_registration_hook(on_buffer)
    register_optimizer_step_post_hook(on_step)
    return trace


def main(output: str, precision: str, without: str, program: str, *arguments: str) -> None:
    if precision == "float64":
        widen(Path(program).read_text())
    switch_off(without)
    trace = watch()
    sys.argv = [program, *arguments]
    runpy.run_path(program, run_name="__main__")
    if os.getenv("RANK", "0") == "0":
        torch.save(trace, output)


if __name__ == "__main__":
    main(*sys.argv[1:])
