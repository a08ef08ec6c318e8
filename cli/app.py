"""The process: how it starts, and how each kind of failure ends it."""

import gc
import os
import signal
import sys
import traceback
from pathlib import Path
from typing import Any, get_args

from ..repair import api
from ..repair.settings import Options, OutputFormat
from ..source.errors import InputError
from .output import terminal
from .output.printing import finish

ALLOCATIONS_BETWEEN_COLLECTIONS = 1_000_000


def main() -> None:
    # Imports and syntax trees make many objects and almost no garbage, so the usual collections only cost time.
    gc.set_threshold(ALLOCATIONS_BETWEEN_COLLECTIONS)
    # An exception, unlike the default action, lets the runs be ended. Under `nohup`, SIGHUP stays ignored.
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, lambda number, _: sys.exit(128 + number))
    for stream in (sys.stdout, sys.stderr):
        stream.reconfigure(errors="backslashreplace")  # pyright: ignore[reportAttributeAccessIssue]
    try:
        _run(sys.argv[1:])
    except InputError as error:
        terminal.show((f"error: {line}" for line in str(error).split("\n")), sys.stderr)
        sys.exit(2)
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
    except BrokenPipeError:
        # The reader has left, as `head` does. Exiting the usual way would flush, and fail again.
        os._exit(1)
    except Exception:
        traceback.print_exc()
        print("error: safegrad itself failed, which is a bug", file=sys.stderr)
        sys.exit(2)
    finally:
        # Spares the interpreter a last collection of everything as it exits.
        gc.freeze()


def _run(arguments: list[str]) -> None:
    if arguments[:1] == ["check"]:
        _check_without_typer(arguments[1:])
    from .commands import app

    # What follows `--` is the user's own command, and not for Typer to read.
    split = arguments.index("--") if "--" in arguments else len(arguments)
    app(arguments[:split], prog_name="safegrad", obj=tuple(arguments[split + 1 :]))


def _check_without_typer(arguments: list[str]) -> None:
    """Typer takes longer to read an argument than a file takes to check, so what editors and hooks pass skips it.

    Returns if there is anything else among the arguments.
    """
    paths, options, words = [], Options(), iter(arguments)
    for word in words:
        flag, equals, value = word.partition("=")
        if flag == "--output-format":
            chosen: Any = value if equals else next(words, None)
            if chosen not in get_args(OutputFormat):
                return
            options["output_format"] = chosen
        elif word == "--force-exclude":
            options["force_exclude"] = True
        elif word.startswith("-"):
            return
        else:
            paths.append(Path(word))
    if paths:
        finish(api.check(paths, **options), paths, options)
