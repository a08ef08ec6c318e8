"""Which codemods are offered for which kind of fault."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from importlib import import_module

import libcst as cst

from ..analysis.findings import Finding
from ..source.text import Sources, apply_edits, changed_files
from .candidate import Candidate, Project
from .editing.statements import NotApplicable

WRITES = ("overwritten", "leaf", "view", "function-view", "expanded", "inference", "captured")
OLD_GRAPHS = ("spent", "stale")
# Each module's `propose` takes a finding and a project, and yields candidates. Of equal ranks, the earlier goes first.
CODEMODS = {
    "inference_mode": ("inference",),
    "leaf_write": ("leaf",),
    "own_memory": ("expanded", "function-view"),
    "clone_read": ("overwritten", "inference"),
    "out_of_place": WRITES,
    "clone_before_write": WRITES,
    "ddp_buffers": ("overwritten",),
    "defer_write": ("overwritten",),
    "index_views": ("view",),
    "out_argument": ("out",),
    "detach_at_exit": ("numpy", "deepcopy"),
    "detach_state": (*OLD_GRAPHS, "compiled-spent", "deepcopy"),
    "detach_value": (*OLD_GRAPHS, "compiled-spent", "deepcopy"),
    "share_graph": (*OLD_GRAPHS, "compiled-spent"),
    "step_order": OLD_GRAPHS,
    "recompute": OLD_GRAPHS,
    "uncache": OLD_GRAPHS,
    "reset_total": ("spent",),
    "step_out": ("compiled-step",),
    "jvp_closure": ("compiled-jvp",),
    "reconnect": ("no-graph", "numpy"),
    "grad_mode": ("no-graph",),
    "numpy_to_torch": ("numpy",),
    "create_graph": ("no-graph", "spent"),
}


def candidates(finding: Finding, sources: Sources) -> Iterator[tuple[Candidate, Sources]]:
    """Each distinct patch that parses, with the patched sources, in the order in which to try them."""
    modules = (import_module(f".{name}", __package__) for name, kinds in CODEMODS.items() if finding.kind in kinds)
    found = [each for module in modules for each in _proposed(partial(module.propose, finding, Project(sources)))]
    return _patches(found, sources)


def applied(propose: Callable[[], Iterable[Candidate]], sources: Sources) -> Iterator[tuple[Candidate, Sources]]:
    """The same for one codemod."""
    return _patches(_proposed(propose), sources)


def _proposed(propose: Callable[[], Iterable[Candidate]]) -> list[Candidate]:
    found = []
    # libcst recurses over long sums, and may not know the newest syntax.
    with contextlib.suppress(NotApplicable, RecursionError, cst.ParserSyntaxError):
        for candidate in propose():
            found.append(candidate)
    return found


def _patches(found: list[Candidate], sources: Sources) -> Iterator[tuple[Candidate, Sources]]:
    seen: set[object] = {()}
    for candidate in sorted(found, key=lambda candidate: candidate.rank):
        try:
            patched = apply_edits(sources, candidate.edits)
        except ValueError:  # Its edits overlap.
            continue
        files = tuple(changed_files(sources, patched))
        if files not in seen and all(file.parses() for file in files):
            seen.add(files)
            yield candidate, patched
