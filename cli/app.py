"""The process: how it starts, and how each kind of failure ends it."""

import gc
import os
import signal
import sys
import traceback
from typing import NoReturn

from ..source.errors import InputError, TooManyScripts
from .output import terminal

ALLOCATIONS_BETWEEN_COLLECTIONS = 1_000_000
SIGNALLED = 128  # Shells report a death by signal as this plus the signal's number.


def main() -> None:
    _prepare_process()
    try:
        _run(sys.argv[1:])
    except InputError as error:
        terminal.show_errors(str(error).split("\n"))
        sys.exit(2)
    except KeyboardInterrupt:
        sys.exit(SIGNALLED + signal.SIGINT)
    except BrokenPipeError:
        # The reader has left, as `head` does. Exiting the usual way would flush, and fail again.
        os._exit(1)
    except MemoryError:
        terminal.show_errors(["safegrad ran out of memory; leave large files out with --exclude"])
        sys.exit(2)
    except Exception:
        traceback.print_exc()
        print("error: safegrad itself failed, which is a bug", file=sys.stderr)
        sys.exit(2)
    finally:
        # Spares the interpreter a last collection of everything as it exits.
        gc.freeze()


def _prepare_process() -> None:
    # Imports and syntax trees make many objects and almost no garbage,
    # so the usual collections only cost time.
    gc.set_threshold(ALLOCATIONS_BETWEEN_COLLECTIONS)

    for number in (signal.SIGTERM, signal.SIGHUP):
        # Under `nohup`, SIGHUP stays ignored.
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, _exit_on_signal)

    for stream in (sys.stdout, sys.stderr):
        stream.reconfigure(errors="backslashreplace")  # pyright: ignore[reportAttributeAccessIssue]


def _exit_on_signal(number: int, _frame: object) -> NoReturn:
    """An exception, unlike the default action, lets the runs be ended."""
    sys.exit(SIGNALLED + number)


def _run(arguments: list[str]) -> None:
    # Imported once the collector has been tuned, because these imports are most of a short `check`.
    from .commands import application

    # What follows `--` is the user's own command, and not for Typer to read.
    dashes = arguments.index("--") if "--" in arguments else len(arguments)
    own_arguments = arguments[:dashes]
    command_to_run = tuple(arguments[dashes + 1 :])
    app = application(own_arguments)
    try:
        app(own_arguments, prog_name="safegrad", obj=command_to_run)
    except TooManyScripts as many:
        if not _may_ask(own_arguments):
            raise
        from .prompts import pick_scripts

        picked = pick_scripts(many.commands)
        if not picked:
            raise InputError("no script was chosen, so none was run") from None
        # A script that is named beside its folder is run, and the other scripts there are not.
        app([*own_arguments, *map(str, picked)], prog_name="safegrad", obj=command_to_run)


def _may_ask(arguments: list[str]) -> bool:
    is_invited = "--interactive" in arguments and os.isatty(0)
    return arguments[:1] == ["fix"] and (is_invited or terminal.is_attended())
