"""Runs a Python program in this process, under the probe."""

from __future__ import annotations

import atexit
import os
import runpy
import sys
import threading
from collections.abc import Callable
from functools import partial
from typing import NoReturn

from ..protocol import Plan
from .isolated_run import IsolatedRun
from .zygote import Zygote


def run_program(plan: Plan, arguments: list[str]) -> None:
    """`arguments` is what follows `python`: a script, or `-m` or `-c` with its text, then the program's own."""
    zygote = None
    if plan["forks_ranks"]:
        zygote = Zygote(partial(_run_rank, plan), plan["folder"])
    run = IsolatedRun(plan)
    run.start()
    if zygote:
        zygote.install(run.patches)

    if arguments[0] == "-m":
        sys.argv = arguments[1:]
        sys.path.insert(0, os.getcwd())
        # `python -m` calls this. Unlike `run_module`, it runs the code in the real `__main__`.
        vars(runpy)["_run_module_as_main"](arguments[1])
    elif arguments[0] == "-c":
        sys.argv = ["-c", *arguments[2:]]
        sys.path.insert(0, "")
        exec(arguments[1], vars(sys.modules["__main__"]))
    else:
        sys.argv = arguments
        run.overlay.run_script(arguments[0])


def _run_rank(plan: Plan, arguments: list[str]) -> NoReturn:
    own_plan = plan.copy()
    own_plan["forks_ranks"] = False
    run_to_exit(partial(run_program, own_plan, arguments))


def run_to_exit(program: Callable[[], None]) -> NoReturn:
    """Ends the process as the interpreter would, but without the half second that it takes to unload torch."""
    code = 1
    try:
        program()
        code = 0
    except SystemExit as leaving:
        code = _exit_code(leaving)
        if isinstance(leaving.code, str):
            print(leaving.code, file=sys.stderr)
    except BaseException as error:
        sys.excepthook(type(error), error, error.__traceback__)
    finally:
        try:
            vars(threading)["_shutdown"]()  # waits for the threads that are no daemons
            atexit._run_exitfuncs()
            sys.stdout.flush()
            sys.stderr.flush()
        finally:
            os._exit(code)


def _exit_code(leaving: SystemExit) -> int:
    if isinstance(leaving.code, int):
        return leaving.code
    return 0 if leaving.code is None else 1
