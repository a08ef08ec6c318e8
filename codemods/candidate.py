"""What a codemod is given, and what it gives back."""

import ast
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Literal, get_args

from ..analysis.findings import Site
from ..analysis.syntax import Syntax, calls_in, syntax_of
from ..source.text import Edit, Sources, Span

# How a patch treats an old or a cut graph, which spares trying it against references
# that it cannot equal. A value is "cut" if it is detached though the snapshot trains through it.
GraphTreatment = Literal["same", "detached", "cut", "recomputed", "reconnected", "connected"]
# Or the one reading that it follows, by changing what the program does.
OwnReading = Literal[
    "copy", "reset", "restrict", "first-backward", "last-backward", "sum", "skip", "zero", "constant", "consume"
]
Treatment = GraphTreatment | OwnReading


@dataclass(frozen=True)
class Candidate:
    title: str
    edits: tuple[Edit, ...]
    rank: int  # the lowest is tried first
    gives: Treatment = "same"
    is_clone: bool = False
    keeps_values: bool = False  # proven from the source, so it may be written even if nothing can be run

    @property
    def has_own_reading(self) -> bool:
        return self.gives in get_args(OwnReading)


@dataclass(frozen=True)
class Project:
    """The files that may be edited."""

    sources: Sources

    def find(self, spans: Iterable[Span]) -> Iterator[tuple[Syntax, ast.expr | ast.stmt]]:
        for span in spans:
            if span.path in self.sources:
                syntax = syntax_of(self.sources[span.path])
                if node := syntax.node_at(span):
                    yield syntax, node

    def expressions(self, sites: Iterable[Site]) -> Iterator[tuple[Syntax, ast.expr, Site]]:
        for site in sites:
            for syntax, node in self.find([site.span]):
                if isinstance(node, ast.expr):
                    yield syntax, node, site

    def calls(self, spans: Iterable[Span], *names: str) -> Iterator[tuple[Syntax, ast.Call]]:
        """The calls at these places. Where only a line is known, those on it with one of the names.

        A name is matched against the end of what is called, so "" stands for any call.
        """
        for syntax, node in self.find(spans):
            if isinstance(node, ast.Call):
                yield syntax, node
            elif isinstance(node, ast.stmt):
                yield from ((syntax, call) for call in calls_in(node) if ast.unparse(call.func).endswith(names))
