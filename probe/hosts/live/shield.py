"""The one way into the probe in real training. Whatever the probe does, the program gets its own call's outcome."""

from __future__ import annotations

from collections.abc import Callable
from time import perf_counter
from typing import Any

from ... import torch_api
from ...interruptions import is_interruption
from ...patches import Around
from .callers import call_as_program

# The seconds that it takes to get here and back, which the clock below does not see.
WAY_IN = 2e-5


class Attempt:
    """The program's call, which the probe may or may not have made by the time that it fails."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function
        self.results: list[Any] = []
        self.error: BaseException | None = None
        self.seconds = 0.0
        # It hides the probe's work from the program's modes and tensor subclasses, and is lifted for the call.
        self.cover = torch_api.unobserved()

    def __getattr__(self, name: str) -> Any:
        return getattr(self.function, name)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        started = perf_counter()
        try:
            self.cover.__exit__(None, None, None)
            self.results.append(call_as_program(self.function, args, kwargs))
        except BaseException as error:
            self.error = error
            raise
        finally:
            self.cover.__enter__()
            self.seconds += perf_counter() - started
        return self.results[0]


class Shield:
    def __init__(self, on_failure: Callable[[Exception], None], on_interruption: Callable[[], None]) -> None:
        """After an interruption, as by a signal handler that raises, the probe's records may be half written."""
        self.on_failure = on_failure
        self.on_interruption = on_interruption
        self.seconds = 0.0  # that tracing has taken

    def call(self, around: Around, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """Calls `function` exactly once, by way of `around` if that works."""
        started = perf_counter()
        attempt = Attempt(function)
        try:
            try:
                with attempt.cover:
                    around(attempt, *args, **kwargs)
            except BaseException as error:
                if error is attempt.error:
                    raise
                self._meet(error)
            if attempt.error is not None:
                raise attempt.error
        finally:
            # The exception holds this frame. In a cycle, it would keep a graph that has run out of memory.
            attempt.error = None
            # The stint may have ended inside the call.
            torch_api.let_go_of_tensors()
            self.seconds += perf_counter() - started - attempt.seconds + WAY_IN
        return attempt.results[0] if attempt.results else call_as_program(function, args, kwargs)

    def safely(self, work: Callable[..., Any], *arguments: Any) -> Any:
        """For work of the probe's alone. None if it fails."""
        try:
            with torch_api.unobserved():
                return work(*arguments)
        except BaseException as error:
            self._meet(error)
            return None

    def charged(self, work: Callable[..., Any], *arguments: Any) -> None:
        """As `safely`, for work that is a part of tracing."""
        started = perf_counter()
        self.safely(work, *arguments)
        self.seconds += perf_counter() - started + WAY_IN

    def _meet(self, error: BaseException) -> None:
        if not isinstance(error, Exception) or is_interruption(error):
            self.on_interruption()
            raise
        self.on_failure(error)
