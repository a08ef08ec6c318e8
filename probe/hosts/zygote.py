"""Starts a run's ranks by a fork, and so spares each of them the import of torch.

Before the program starts, the run forks a *zygote*, which has imported torch and done nothing else. Where the program
spawns a process or launches a rank, the zygote forks it, and Linux hands the orphan to the program as its child.
"""

from __future__ import annotations

import fcntl
import inspect
import json
import multiprocessing.util
import os
import re
import socket
import subprocess
import sys
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn

import torch

from ..isolation.gates import real
from ..patches import Patches
from . import markers
from .processes import adopt_orphans

LONGEST_REQUEST = 100_000  # bytes
MOST_FILES = 250  # Linux passes no more in one message
PID_BYTES = 32
# In the command of a spawned worker, and in that of the server from which multiprocessing forks its workers.
WORKERS = re.compile(r"--multiprocessing-fork|multiprocessing\.forkserver")
# Python and torch read these as they start, so a process that is given other values has to start afresh.
READ_AT_START = ("TORCH_", "TORCHDYNAMO", "TORCHINDUCTOR", "PYTORCH_", "PYTHON", "LD_")
READ_LATER = ("TORCH_NCCL_", "TORCH_DISTRIBUTED_")
# The arguments of `Popen._execute_child` that a fork cannot honour, and those that mean a pipe unless they are -1.
UNSUPPORTED = ("executable", "preexec_fn", "pass_fds", "shell", "uid", "gid", "gids")
PIPE_ENDS = ("p2cread", "c2pread", "errread")

# Runs what follows `python`, and ends the process.
Start = Callable[[list[str]], NoReturn]


class Zygote:
    def __init__(self, start: Start, records: str) -> None:
        self.owner = os.getpid()
        self.variables = _read_at_start(os.environ)
        self.lock = threading.Lock()
        self.channel, far_end = socket.socketpair(type=socket.SOCK_SEQPACKET)
        if os.fork() == 0:
            self.channel.close()
            markers.announce(records)
            _serve(far_end, start)
        far_end.close()
        adopt_orphans()

    def install(self, patches: Patches) -> None:
        self._replace_spawning(patches)
        self._replace_launching(patches)

    def _replace_spawning(self, patches: Patches) -> None:
        spawn_afresh = multiprocessing.util.spawnv_passfds

        def spawn(path: Any, args: Any, passfds: Any) -> int:
            child = None
            if WORKERS.search(" ".join(map(os.fsdecode, args))):
                files = {int(number): int(number) for number in passfds}
                child = self._fork(args, os.environ, files)
            return child or spawn_afresh(path, args, passfds)

        patches.replace(multiprocessing.util, "spawnv_passfds", spawn)

    def _replace_launching(self, patches: Patches) -> None:
        launch_afresh = vars(subprocess.Popen)["_execute_child"]
        signature = inspect.signature(launch_afresh)

        def launch(process: Any, *args: Any, **kwargs: Any) -> None:
            given = signature.bind(process, *args, **kwargs).arguments
            child = self._fork_rank(given)
            if child is None:
                launch_afresh(process, *args, **kwargs)
            else:
                process.pid = child
                process._child_created = True

        patches.replace(subprocess.Popen, "_execute_child", launch)

    def _fork_rank(self, given: Mapping[str, Any]) -> int | None:
        is_rank = "LOCAL_RANK" in (given["env"] or {})
        has_pipe = any(given[end] != -1 for end in PIPE_ENDS)
        if not is_rank or has_pipe or given["cwd"] or any(map(given.get, UNSUPPORTED)):
            return None
        outputs = {1: given["c2pwrite"], 2: given["errwrite"]}
        files = {number: file for number, file in outputs.items() if file != -1}
        return self._fork(given["args"], given["env"], files, given["start_new_session"])

    def _fork(
        self, command: Sequence[Any], variables: Mapping[str, str], files: dict[int, int], is_session: bool = False
    ) -> int | None:
        """The new process, or None if it has to start afresh. `files` has what each of its descriptors is to be."""
        arguments = _python_arguments(command)
        is_alike = _read_at_start(variables) == self.variables
        if arguments is None or not is_alike or os.getpid() != self.owner:
            return None

        files = {0: 0, 1: 1, 2: 2, **files}
        request = {
            "arguments": arguments,
            "variables": dict(variables),
            "folder": real.getcwd(),
            "files": list(files),
            "is_session": is_session,
        }
        message = json.dumps(request).encode()
        if len(message) > LONGEST_REQUEST or len(files) > MOST_FILES:
            return None
        with self.lock:
            socket.send_fds(self.channel, [message], list(files.values()))
            return int(self.channel.recv(PID_BYTES))


def _read_at_start(variables: Mapping[str, str]) -> dict[str, str]:
    names = (name for name in variables if name.startswith(READ_AT_START))
    return {name: variables[name] for name in names if not name.startswith(READ_LATER)}


def _python_arguments(command: Sequence[Any]) -> list[str] | None:
    """What follows this very interpreter, unless that is an option which a fork cannot take on."""
    python, *arguments = map(os.fsdecode, command)
    # multiprocessing repeats this process's own options, such as the -B of PYTHONDONTWRITEBYTECODE.
    own_options = vars(subprocess)["_args_from_interpreter_flags"]()
    if arguments[: len(own_options)] == own_options:
        del arguments[: len(own_options)]
    if arguments[:1] == ["-u"]:
        # Every run is unbuffered anyway.
        del arguments[0]
    if python != sys.executable or not arguments:
        return None
    has_option = arguments[0].startswith("-") and arguments[0] not in ("-c", "-m")
    return None if has_option else arguments


def _serve(channel: socket.socket, start: Start) -> NoReturn:
    while True:
        message, files, _, _ = socket.recv_fds(channel, LONGEST_REQUEST, MOST_FILES)
        if not message:
            os._exit(0)
        reading, writing = os.pipe()
        if os.fork() == 0:
            # This process ends at once, which makes an orphan of its child.
            child = os.fork()
            if child == 0:
                channel.close()
                os.close(reading)
                os.close(writing)
                _become(json.loads(message), files, start)
            os.write(writing, str(child).encode())
            os._exit(0)
        os.wait()
        channel.send(os.read(reading, PID_BYTES))
        for file in (reading, writing, *files):
            os.close(file)


def _become(request: dict[str, Any], received: list[int], start: Start) -> NoReturn:
    if request["is_session"]:
        os.setsid()
    os.chdir(request["folder"])
    _renumber(received, request["files"])

    os.environ.clear()
    os.environ.update(request["variables"])
    # torchrun sets this for its ranks, and OpenMP has read it already.
    threads = os.environ.get("OMP_NUM_THREADS", "")
    if threads.isdigit() and int(threads):
        torch.set_num_threads(int(threads))
    start(request["arguments"])


def _renumber(received: list[int], wanted: list[int]) -> None:
    """By way of numbers above them all, since one file may have the number that another is to get."""
    above = max(received + wanted) + 1
    copies = [fcntl.fcntl(file, fcntl.F_DUPFD, above) for file in received]
    for file in received:
        os.close(file)
    for copy, number in zip(copies, wanted):
        os.dup2(copy, number)
        os.close(copy)
