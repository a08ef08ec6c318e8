"""Forks a kernel, and makes a fork server of the copy. Nothing that the copy or its runs do may reach the kernel."""

from __future__ import annotations

import atexit
import builtins
import gc
import getpass
import json
import os
import signal
import sys
import threading
import warnings
from typing import Any, NoReturn, TextIO

import torch

from ...isolation import gates
from ...patches import Patches
from ...recording.recorder import is_rank
from ..server import answer_requests, ask_in_a_fork
from . import sharing
from .cell_run import CellRuns, RandomStreams
from .holdings import Kernel

ACCELERATORS = ("cuda", "xpu")
NO_BACKWARD = "autograd has started its threads for a GPU, and torch runs no backward in a fork after that"

_kernels_streams: list[Any] = []


def obstacle() -> str | None:
    """Why a fork would be no true copy, as far as the kernel itself can tell."""
    if sys.platform != "linux" or not hasattr(os, "fork"):
        return "that takes Linux's fork"
    for name in ACCELERATORS:
        if hasattr(torch, name) and getattr(torch, name).is_initialized():
            return f"{name.upper()} has started, and does not work in a fork"
    if is_rank():
        return "it belongs to a process group, which does not work in a fork"
    return None


def start(kernel: Kernel, variables: dict[str, str], scratch: str) -> tuple[int, TextIO, TextIO]:
    """The server's process, and the streams of its requests and its answers."""
    # Python seeds `random` afresh in a fork.
    streams = RandomStreams()
    from_kernel, to_server = os.pipe()
    from_server, to_kernel = os.pipe()
    requests = os.fdopen(to_server, "w")
    answers = os.fdopen(from_server)
    try:
        # Python warns of a fork beside threads. The copy needs none of the kernel's.
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", DeprecationWarning)
            process = os.fork()
        if process == 0:
            os.dup2(from_kernel, 0)
            _serve(kernel, streams, variables, scratch, os.fdopen(to_kernel, "w", buffering=1))
    finally:
        os.close(from_kernel)
        os.close(to_kernel)
    return process, requests, answers


def _serve(
    kernel: Kernel, streams: RandomStreams, variables: dict[str, str], scratch: str, answers: TextIO
) -> NoReturn:
    """Runs in the fork, and never returns: an exception that got out of here would start a second kernel."""
    try:
        # The kernel's garbage is the kernel's to finalize.
        gc.disable()
        _leave_process_duties()
        files = sharing.disconnect(answers.fileno(), kernel.own_files)
        sharing.unshare_memory()
        _keep_to_one_thread()
        kernel.leave()
        _use_plain_streams()
        os.environ.update(variables)
        _put_hub_offline()
        gates.install(Patches())

        if not ask_in_a_fork(_can_run_backward):
            print(json.dumps({"error": NO_BACKWARD}), file=answers)
            os._exit(1)
        runs = CellRuns(kernel, streams, files)
        gc.freeze()
        gc.enable()
        has_cuda = ask_in_a_fork(torch.cuda.is_available)
        greeting = {"torch": str(torch.__version__), "cuda": has_cuda, "spent": sorted(runs.holdings.spent)}
        answer_requests(answers, greeting, runs.launch, scratch)
    except BaseException as error:
        print(json.dumps({"error": f"setting up the copy raised {type(error).__name__}: {error}"}), file=answers)
    finally:
        os._exit(1)


def _leave_process_duties() -> None:
    # Jupyter interrupts the kernel's whole process group. The kernel then ends the server.
    os.setsid()
    signal.set_wakeup_fd(-1)
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGCHLD):
        signal.signal(number, signal.SIG_DFL)
    # A run ends as an interpreter does, and must not do the kernel's cleanup.
    atexit._clear()
    vars(threading)["_threading_atexits"].clear()


def _put_hub_offline() -> None:
    """The Hugging Face client read `HF_HUB_OFFLINE` when the kernel imported it, so its copy is set too."""
    constants = sys.modules.get("huggingface_hub.constants")
    if constants and os.environ.get("HF_HUB_OFFLINE") == "1":
        Patches().replace(constants, "HF_HUB_OFFLINE", True)


def _keep_to_one_thread() -> None:
    """OpenMP's threads do not survive a fork, and an operation would wait for them for ever."""
    torch.set_num_threads(1)
    Patches().replace(torch, "set_num_threads", lambda _: None)


def _use_plain_streams() -> None:
    # Freeing the old ones could close the descriptors.
    _kernels_streams.extend((sys.stdin, sys.stdout, sys.stderr))
    sys.stdin = os.fdopen(0, closefd=False)
    sys.stdout = os.fdopen(1, "w", buffering=1, errors="backslashreplace", closefd=False)
    sys.stderr = os.fdopen(2, "w", buffering=1, errors="backslashreplace", closefd=False)
    sys.excepthook = sys.__excepthook__
    Patches().replace(builtins, "input", _no_input)
    Patches().replace(getpass, "getpass", _no_input)


def _no_input(*_: Any, **__: Any) -> NoReturn:
    raise EOFError("a copy of the kernel cannot ask for input")


def _can_run_backward() -> bool:
    try:
        with torch.inference_mode(False), torch.enable_grad():
            torch.ones((), device="cpu", requires_grad=True).exp().backward()
    except RuntimeError:
        return False
    return True
