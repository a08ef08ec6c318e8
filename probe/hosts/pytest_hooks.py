"""A pytest plugin: pytest catches a test's exception, and the probe has to hear of it."""

from __future__ import annotations

from typing import Any

from .isolated_run import IsolatedRun


def pytest_exception_interact(call: Any) -> None:
    if IsolatedRun.current is None or call.excinfo is None:
        return
    error = call.excinfo.value
    # An error while a test module is imported comes wrapped.
    if call.when == "collect" and error.__cause__:
        error = error.__cause__
    IsolatedRun.current.session.fail(error)
