"""Names the exception that a program raised."""

from __future__ import annotations

import os
import re
import traceback
from typing import TYPE_CHECKING

from ..faults.registry import SYMPTOMS
from .blame import LOST_PEER, place_in_probe, ranks_end
from .places import raised_at, resolve
from .protocol import Failure
from .vocabulary import NO_CUDA, OTHER, Kind

if TYPE_CHECKING:
    from .protocol import Origin

NO_CUDA_ERRORS = (
    "not compiled with CUDA",
    "no NVIDIA driver",
    "No CUDA GPUs are available",
    "torch.cuda.is_available() is False",
    "compiled without CUDA support",
    "_cuda_setDevice",
    "without ATen_cuda library",
    "Tried to instantiate dummy base class",
    "requires CUDA support",
    "no pinned memory allocator",
    "pin_memory=True requires",
    "Cannot access accelerator device when none is available",
    "CUDA driver version is insufficient",
    "have NCCL built in",
    "NCCL is only supported with GPUs",
)
# In torch's message about an overwritten tensor.
SHAPE_AND_VERSIONS = re.compile(r"\[\S+ (?P<shape>\[[\d, ]*\])\].* version (?P<now>\d+); .* version (?P<saved>\d+)")
OUT_OF_MEMORY = re.compile(r"out of memory|can't allocate memory|std::bad_alloc|_STATUS_ALLOC_FAILED")
# Longer than any first line of torch's own. What passes it is data, such as a list of keys.
LONGEST_PASSAGE = 1500
LONGEST_SENTENCE = 500
MOST_CURES = 8
CURE = re.compile(
    r"(?i)\b(hint|please|consider|try|instead|make sure|ensure|workaround|should|must|need to|you (can|may|could)"
    r"|use|using|set|setting|specify|pass|passing|call|calling|wrap|clone|detach|enable|disable|remove)\b"
)
# Advice that only brings more output, or hides the error.
NO_CURE = re.compile(r"TORCH_LOGS|TORCHDYNAMO_VERBOSE|suppress_errors|Developer debug|(?i:(file|report) an issue)")
# From here on, a message holds frames.
FRAMES = re.compile(r"^\s*(from user code:|Exception raised from|Original traceback:|Traceback \(most)", re.MULTILINE)
STYLE_CODE = re.compile(r"\x1b\[[\d;]*m")
COMPILER_FILES = ("_dynamo", "_inductor", "aot_autograd", "torchinductor")


def kind_of(error: BaseException) -> Kind:
    message = str(error)
    for symptom in SYMPTOMS.values():
        if any(fragment in message for fragment in symptom.errors):
            return symptom.kind
    for symptom in SYMPTOMS.values():
        if any(fragment in message for fragment in symptom.errors_under_vmap) and _passed_through_vmap(error):
            return symptom.kind
    if any(fragment in message for fragment in NO_CUDA_ERRORS):
        return NO_CUDA
    return OTHER


def is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, MemoryError) or bool(OUT_OF_MEMORY.search(str(error)))


def describe_failure(error: BaseException, step: int, iteration: int) -> Failure:
    kind = kind_of(error)
    message = f"{type(error).__name__}: {summary(str(error))}".rstrip(": ")
    origin: Origin = "program"
    if ending := ranks_end(error):
        origin = "launcher"
        message = summary(ending)
    elif kind == OTHER and (place := place_in_probe(error)):
        origin = "safegrad"
        message += f" (in safegrad's {place})"
    if LOST_PEER.search(str(error)):
        origin = "peer"
    return Failure(
        kind=kind,
        origin=origin,
        message=message,
        stack=resolve(raised_at(error.__traceback__)),
        step=step,
        iteration=iteration,
        in_compiler=_passed_through_compiler(error),
    )


def _passed_through_vmap(error: BaseException) -> bool:
    vmap = os.path.join("_functorch", "vmap.py")
    return any(frame.filename.endswith(vmap) for frame in traceback.extract_tb(error.__traceback__))


def summary(message: str) -> str:
    """One line, with the start of a message and each later sentence that names a cure."""
    first, *others = _passages(message)
    # As in "backend='inductor' raised:", which has the error on its next line.
    if first.endswith(":") and others:
        first += f" {others.pop(0)}"
    if len(first) > LONGEST_PASSAGE:
        start, *rest = _sentences(first)
        first = _shortened(start)
        others = rest + others

    later = [sentence for passage in others for sentence in _sentences(passage)]
    cures = [sentence for sentence in later if CURE.search(sentence) and not NO_CURE.search(sentence)]
    return " ".join([first, *map(_shortened, cures[:MOST_CURES])])


def _passages(message: str) -> list[str]:
    """Its lines, but a sentence that is wrapped stays whole."""
    text = STYLE_CODE.sub("", message).strip()
    text = FRAMES.split(text)[0] or text
    lines = re.split(r"\n(?![ \t]*[a-z`'])", text)
    return [" ".join(line.split()) for line in lines if line.strip()] or [""]


def _sentences(passage: str) -> list[str]:
    return re.split(r"(?<=[.!?]) (?=[A-Z(`])", passage)


def _shortened(sentence: str) -> str:
    """Keeps both ends, for what comes after a long list may be the cure."""
    if len(sentence) <= LONGEST_SENTENCE:
        return sentence
    half = LONGEST_SENTENCE // 2
    return f"{sentence[:half]} ... {sentence[-half:]}"


def _passed_through_compiler(error: BaseException) -> bool:
    for frame in traceback.extract_tb(error.__traceback__):
        if any(part.startswith(COMPILER_FILES) for part in frame.filename.split(os.sep)):
            return True
    return False
