"""Names the exception that a program raised."""

from __future__ import annotations

import os
import textwrap
import traceback

from .places import raised_at, resolve
from .protocol import Failure

# Short fragments, which have survived the rewordings of torch 2.x. The first match wins.
KINDS = (
    ("overwritten", "modified by an inplace operation"),
    ("spent", "backward through the graph a second time"),
    ("leaf", "leaf Variable that requires grad"),
    ("function-view", "created inside a custom Function"),
    ("view", "is a view and is being modified inplace"),
    ("view", "is a view and its base or another view of its base has been modified"),
    ("view", "view was created in no_grad mode"),
    ("expanded", "more than one element of the written-to tensor"),
    ("out", "out=... arguments don't support automatic differentiation"),
    ("inference", "Inference tensors cannot be saved for backward"),
    ("inference", "Inplace update to inference tensor"),
    ("captured", "would mutate a captured Tensor"),
    ("numpy", "numpy() on Tensor that requires grad"),
    ("deepcopy", "support the deepcopy protocol"),
    ("no-cuda", "not compiled with CUDA"),
    ("no-cuda", "no NVIDIA driver"),
    ("no-cuda", "No CUDA GPUs are available"),
    ("no-cuda", "torch.cuda.is_available() is False"),
    ("no-cuda", "_cuda_setDevice"),
    ("no-cuda", "have NCCL built in"),
    ("no-cuda", "NCCL is only supported with GPUs"),
    ("no-graph", "does not require grad and does not have a grad_fn"),
)
LONGEST_MESSAGE = 200
COMPILER_FILES = ("_dynamo", "_inductor", "aot_autograd", "torchinductor")


def kind_of(error: BaseException) -> str:
    message = str(error)
    return next((kind for kind, fragment in KINDS if fragment in message), "other")


def describe_failure(error: BaseException, step: int, iteration: int) -> Failure:
    files = [frame.filename for frame in traceback.extract_tb(error.__traceback__)]
    first_line = textwrap.shorten(str(error).strip().partition("\n")[0], LONGEST_MESSAGE, placeholder=" ...")
    return Failure(
        kind=kind_of(error),
        message=f"{type(error).__name__}: {first_line}".rstrip(": "),
        stack=resolve(raised_at(error.__traceback__)),
        step=step,
        iteration=iteration,
        in_compiler=any(part.startswith(COMPILER_FILES) for file in files for part in file.split(os.sep)),
    )
