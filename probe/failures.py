"""Names the exception that a program raised."""

from __future__ import annotations

import os
import textwrap
import traceback

from ..faults.illegal_write.rule import BROADCAST_ERROR, UNBATCHED
from ..faults.registry import SYMPTOMS
from .places import raised_at, resolve
from .protocol import NO_CUDA, OTHER, Failure, Kind

NO_CUDA_ERRORS = (
    "not compiled with CUDA",
    "no NVIDIA driver",
    "No CUDA GPUs are available",
    "torch.cuda.is_available() is False",
    "_cuda_setDevice",
    "have NCCL built in",
    "NCCL is only supported with GPUs",
)
LONGEST_MESSAGE = 200
COMPILER_FILES = ("_dynamo", "_inductor", "aot_autograd", "torchinductor")


def kind_of(error: BaseException) -> Kind:
    message = str(error)
    for symptom in SYMPTOMS.values():
        if any(fragment in message for fragment in symptom.errors):
            return symptom.kind
    if BROADCAST_ERROR in message and _passed_through_vmap(error):
        return UNBATCHED
    if any(fragment in message for fragment in NO_CUDA_ERRORS):
        return NO_CUDA
    return OTHER


def describe_failure(error: BaseException, step: int, iteration: int) -> Failure:
    first_line = str(error).strip().partition("\n")[0]
    summary = textwrap.shorten(first_line, LONGEST_MESSAGE, placeholder=" ...")
    return Failure(
        kind=kind_of(error),
        message=f"{type(error).__name__}: {summary}".rstrip(": "),
        stack=resolve(raised_at(error.__traceback__)),
        step=step,
        iteration=iteration,
        in_compiler=_passed_through_compiler(error),
    )


def _passed_through_vmap(error: BaseException) -> bool:
    vmap = os.path.join("_functorch", "vmap.py")
    return any(frame.filename.endswith(vmap) for frame in traceback.extract_tb(error.__traceback__))


def _passed_through_compiler(error: BaseException) -> bool:
    for frame in traceback.extract_tb(error.__traceback__):
        if any(part.startswith(COMPILER_FILES) for part in frame.filename.split(os.sep)):
            return True
    return False
