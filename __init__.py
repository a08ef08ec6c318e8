"""Repairs PyTorch autograd faults and verifies each fix by comparing gradients."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .analysis.findings import Finding
    from .cli.comparing.api import Comparison, compare
    from .cli.mapping.api import WeightMap, map_weights
    from .cli.notebook.extension import load_ipython_extension, unload_ipython_extension
    from .cli.watching import SilentFaultError, watch
    from .repair.api import check, fix, verify
    from .repair.report import Report, Result
    from .repair.review import Decider, Reviewer
    from .source.errors import InputError
    from .verification.verdicts import Verdict

__all__ = [
    "Comparison",
    "Decider",
    "Finding",
    "InputError",
    "Report",
    "Result",
    "Reviewer",
    "SilentFaultError",
    "Verdict",
    "WeightMap",
    "check",
    "compare",
    "fix",
    "load_ipython_extension",
    "map_weights",
    "unload_ipython_extension",
    "verify",
    "watch",
]
# Each name is imported on first use, because importing any part of the package runs this file.
_HOMES = {
    "Decider": ".repair.review",
    "Finding": ".analysis.findings",
    "InputError": ".source.errors",
    "Report": ".repair.report",
    "Result": ".repair.report",
    "Reviewer": ".repair.review",
    "Verdict": ".verification.verdicts",
    "check": ".repair.api",
    "fix": ".repair.api",
    "verify": ".repair.api",
    "Comparison": ".cli.comparing.api",
    "compare": ".cli.comparing.api",
    "WeightMap": ".cli.mapping.api",
    "map_weights": ".cli.mapping.api",
    "SilentFaultError": ".cli.watching",
    "watch": ".cli.watching",
    "load_ipython_extension": ".cli.notebook.extension",
    "unload_ipython_extension": ".cli.notebook.extension",
}


def __dir__() -> list[str]:
    return __all__


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_HOMES[name], __name__), name)
