"""The state of one abstract run, and the ways in which its path forks and joins."""

import ast
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path

from ...source.text import SourceFile
from .evidence import Action, Event, Sighting
from .graph import Moment
from .heap import Changes, Heap
from .merging import Merger
from .project import ModuleIndex
from .values import (
    UNKNOWN,
    Arguments,
    Class,
    Constant,
    Environment,
    GradMode,
    Instance,
    Items,
    Mode,
    Names,
    RunEnds,
    Table,
    Value,
)

BUDGET = 150_000
# Each level takes a few of Python's own frames, of which there are a thousand.
DEEPEST = 90
NO_ARGUMENTS = Arguments()
# The events that by themselves do nothing to a gradient.
BYSTANDERS = ("unseen", "pass", "scale", "checkpoint", "build")


class PathEnds(Exception):
    """Nothing follows on this path: it raised, or its outcome has been handed to a `Landing`."""


class Jump(Exception):
    def __init__(self, kind: str, value: Value = None) -> None:
        self.kind = kind  # "return", "break" or "continue"
        self.value = value


@dataclass
class Landing:
    """Where a `return`, `break` or `continue` lands, with the paths that have got there already."""

    kind: str
    mark: int  # The journal's length when the code that they leave began.
    outcomes: list[tuple[Changes, Value]] = field(default_factory=list)
    since: int = 0  # When the last of them arrived. What runs later assumes that it was not taken.


class Machine(ABC):
    def __init__(self, project: ModuleIndex, file: SourceFile) -> None:
        self.project = project
        self.heap = Heap(BUDGET)
        self.script = file.path
        self.modules: dict[Path, Environment] = {}

        # Where the run is.
        self.scope = Environment(file, None, Names())
        self.node: ast.AST = file.tree
        self.caller: Moment | None = None
        self.layer: Moment | None = None  # Where the torch.nn layer that is running was built.
        self.mode = Mode()
        self.time = 0
        self.depth = 0
        self.muted = 0  # Within code that may be meant to fail, or a state that no iteration has.
        self.catching = 0  # Within a `try` that has handlers.
        self.forks: list[int] = []  # When each open branch on an unknown condition began.
        self.targets: list[Landing] = []

        # What it has seen.
        self.backwards = 0
        self.compiles = False
        self.last_recorded: dict[tuple[ast.AST, ...], int] = {}  # When each stack last made a node.
        self.cuts: list[Moment] = []  # Where values have left the graph since the last backward.
        self.evidence: list[Sighting] = []
        self.entered: set[ast.AST] = set()  # The functions and the calls that it has run.
        self.log: list[Event] = []
        self.results: list[tuple[ast.Return, Value]] = []  # Of the function in which it started.

    @abstractmethod
    def evaluate(self, node: ast.expr) -> Value: ...

    @abstractmethod
    def execute(self, block: list[ast.stmt]) -> None: ...

    @abstractmethod
    def assign(self, target: ast.expr, value: Value) -> None: ...

    @abstractmethod
    def call(self, callee: Value, call: Arguments) -> Value: ...

    @abstractmethod
    def attribute(self, owner: Value, name: str) -> Value: ...

    @abstractmethod
    def special(self, owner: Value, name: str, *args: Value) -> Value:
        """Calls a method that the project defines for the owner. MISSING if there is none."""

    @property
    def recording(self) -> bool | None:
        """Whether operations add to the graph now."""
        if self.heap.mode_escaped or self.mode.inference is None:
            return None
        return False if self.mode.inference else self.mode.grad

    def here(self) -> Moment:
        """Each call moves the clock on, so that any two events have an order."""
        self.time += 1
        return Moment(self.scope.file, self.node, self.caller, self.time)

    def descend(self) -> None:
        """The caller takes one off `depth` when it is done.

        `deeper` does both, but is too slow to use for every node.
        """
        self.depth += 1
        self.heap.budget -= 1
        if self.depth > DEEPEST or self.heap.budget < 0:
            raise RunEnds

    @contextmanager
    def deeper(self) -> Iterator[None]:
        self.descend()
        try:
            yield
        finally:
            self.depth -= 1

    def unknown(self, *values: Value) -> Value:
        """The result of unknown code that is given these values."""
        self.heap.escape(*values)
        is_noted = bool(self.log) and self.log[-1].place.node is self.node
        if isinstance(self.node, ast.Call) and not is_noted:
            self.note("unseen", self.node)
        return UNKNOWN

    def note(self, action: Action, node: ast.AST, subject: Value = UNKNOWN, call: Arguments = NO_ARGUMENTS) -> None:
        self.time += 1
        self.log.append(Event(action, Moment(self.scope.file, node, self.caller, self.time), subject, call))

    def new_list(self, members: Sequence[Value], partial: bool = False, once: bool = False) -> Items:
        self.heap.spend(len(members) // 4)
        return self.heap.create(Items(tuple(members), partial, once))

    def new_table(self, entries: dict[Constant, Value]) -> Table:
        self.heap.spend(len(entries) // 4)
        return self.heap.create(Table(entries))

    def new_names(self, values: dict[str, Value] | None = None) -> Names:
        return self.heap.create(Names(values or {}))

    def new_native(self, native: str, attributes: dict[str, Value] | None = None) -> Instance:
        """An instance of a modelled class, such as an optimizer."""
        return Instance(Class(Names(), (), native), self.new_names(attributes))

    def report(self, evidence: Sighting, since: int = 0) -> None:
        """`since` is when the fault began.

        The fault is certain only if no unknown condition has been assumed after that.
        """
        if self.muted:
            return
        last_assumption = max([0, *self.forks, *(target.since for target in self.targets)])
        if since < last_assumption or (self.compiles and evidence.depends_on_compiler()):
            evidence = replace(evidence, certain=False)
        self.evidence.append(evidence)

    @contextmanager
    def inside(self, scope: Environment) -> Iterator[None]:
        outer, self.scope = self.scope, scope
        try:
            yield
        finally:
            self.scope = outer

    @contextmanager
    def under(self, manager: GradMode) -> Iterator[None]:
        previous = manager.previous or self.mode
        self.mode = replace(self.mode, **manager.changes)
        try:
            yield
        finally:
            self.mode = previous

    @contextmanager
    def muting(self) -> Iterator[None]:
        self.muted += 1
        try:
            yield
        finally:
            self.muted -= 1

    def either(self, *arms: Callable[[], Value], merger: Merger | None = None) -> Value:
        """Runs each arm from the present state, and keeps what all that come back agree on."""
        mark = len(self.heap.journal)
        mode = self.mode
        outcomes = []
        forked = len(self.log)
        self.forks.append(self.here().time)
        try:
            for arm in arms:
                logged = len(self.log)
                try:
                    result = arm()
                    outcomes.append((self.heap.changes(mark), result))
                except Jump as jump:
                    self._arrive_early(jump)
                except PathEnds:
                    pass
                self._close_arm(forked, logged)
                self.heap.undo(mark)
                self.heap.mode_escaped |= self.mode != mode
                self.mode = mode
        finally:
            self.forks.pop()
        if not outcomes:
            raise PathEnds
        return (merger or Merger(self.heap)).merge(outcomes)

    def landing(self, kind: str, body: Callable[[], Value], finished: Environment | None = None) -> Value:
        """Runs code that a jump of this kind leaves, and merges the paths that leave it.

        The variables of `finished` are not needed afterwards.
        """
        target = Landing(kind, len(self.heap.journal))
        result = None
        ended = False  # Whether the last path went elsewhere, so that only the earlier ones land.
        self.targets.append(target)
        try:
            result = body()
        except Jump as jump:
            if jump.kind == kind:
                result = jump.value
            elif target.outcomes:
                self._arrive_early(jump)
                ended = True
            else:
                raise
        except PathEnds:
            if not target.outcomes:
                raise
            ended = True
        finally:
            self.targets.pop()

        if not target.outcomes:
            return result
        if not ended:
            target.outcomes.append((self.heap.changes(target.mark), result))
        self.heap.undo(target.mark)
        unneeded = finished.names if finished and not finished.captured else None
        return Merger(self.heap).merge(target.outcomes, unneeded)

    def _close_arm(self, forked: int, began: int) -> None:
        """Keeps an arm's events apart from those of the other arms, which come next to them in the log.

        An arm that only clips stays open, so that `if limit: clip_grad_norm_(...)` is seen beside what follows it.
        """
        if all(event.action in ("clip", *BYSTANDERS) for event in self.log[began:]):
            return
        self.note("unknown", self.node)
        if any(event.action == "clip" for event in self.log[forked:began]):
            self.note("unknown", self.node)
            self.log.insert(began, self.log.pop())

    def _arrive_early(self, jump: Jump) -> None:
        """Leaves a path's outcome where it lands, to be merged once the other paths get there."""
        for target in reversed(self.targets):
            if target.kind == jump.kind:
                target.outcomes.append((self.heap.changes(target.mark), jump.value))
                target.since = self.here().time
                return
        raise RunEnds  # `ast` accepts a `return` outside any function.
