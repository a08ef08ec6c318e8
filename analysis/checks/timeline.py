"""Reads a run's log: which events are next to each other, and whether two are about one object.

A run knows the optimizer that a helper is handed. It knows nothing of `self.opt` in a class whose base is from another
library. There, the expression stands for the value, and the index of names says what it can be.
"""

import ast
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

from ..flow.evidence import Event
from ..flow.graph import Moment
from ..flow.optimizers import OPTIMIZER, SCALER, SCALERS, is_optimizer_class
from ..flow.values import UNKNOWN, Instance, Items, Value
from ..index import Index, index_of
from ..slicing import feeding
from ..syntax import argument, called_name, calls_in, dotted, receiver, statements_in
from .control import has_jump
from .effects import is_foreign, is_inert, may_touch_gradients


@dataclass(frozen=True)
class Subject:
    """An optimizer, a scaler or a model, and the expression that gave it at some place."""

    value: Value
    node: ast.expr | None
    place: Moment

    @property
    def index(self) -> Index:
        return index_of(self.place.file)

    def is_same(self, other: "Subject") -> bool:
        if isinstance(self.value, Instance) and isinstance(other.value, Instance):
            return self.value is other.value
        # In another call of the function, the same name may be another object.
        return self.place.caller is other.place.caller and self.is_named_by(other.node)

    def is_named_by(self, node: ast.expr | None) -> bool:
        if self.node is None or node is None or node not in self.index.parents:
            return False
        return self.index.is_same(self.node, node)

    def is_scaler(self) -> bool:
        return self._native() == SCALER or self._makers().issubset(SCALERS)

    def is_scheduler(self) -> bool:
        return all(maker.startswith("torch.optim.lr_scheduler.") for maker in self._makers())

    def is_torch_optimizer(self) -> bool:
        """Whether it is known to be from `torch.optim`. Another library's may keep gradients of its own."""
        return self._native() == OPTIMIZER or all(map(is_optimizer_class, self._makers()))

    def _native(self) -> str:
        return self.value.kind.native if isinstance(self.value, Instance) else ""

    def _makers(self) -> set[str]:
        return self.index.makers(self.node) if self.node else {""}


def call_of(event: Event) -> ast.Call:
    assert isinstance(event.place.node, ast.Call)
    return event.place.node


def owner_of(event: Event) -> Subject:
    """The `a` of `a.step()`."""
    return Subject(event.subject, receiver(call_of(event)), event.place)


def optimizer_of(step: Event) -> Subject | None:
    """That of `opt.step()` or `scaler.step(opt)`. None for a step with a closure, or of an environment."""
    call, owner = call_of(step), owner_of(step)
    if call.keywords or len(call.args) > 1:
        return None
    if call.args:
        return Subject(step.call.get(0, "optimizer"), call.args[0], step.place) if owner.is_scaler() else None
    return owner if isinstance(step.subject, Instance) or dotted(receiver(call)) else None


def model_in(place: Moment, value: Value, name: str) -> Subject:
    """The `net` of a call whose first argument is `net.parameters()`."""
    weights = argument(place.node, 0, name) if isinstance(place.node, ast.Call) else None
    owner = receiver(weights) if isinstance(weights, ast.Call) and called_name(weights) == "parameters" else None
    return Subject(value.module if isinstance(value, Items) else UNKNOWN, owner, place)


class Timeline:
    def __init__(self, log: list[Event]) -> None:
        self.log = log

    @cached_property
    def _positions(self) -> dict[int, int]:
        return {event.place.time: position for position, event in enumerate(self.log)}

    @cached_property
    def _clips(self) -> set[ast.AST]:
        return {clip.place.node for clip in self.all("clip")}

    def all(self, action: str) -> list[Event]:
        return [event for event in self.log if event.action == action]

    def visits(self, action: str) -> list[list[Event]]:
        """For each such call in the source, and each chain of calls that leads to it, the times that it ran."""
        by_frames: dict[tuple[ast.AST, ...], list[Event]] = {}
        for event in self.all(action):
            by_frames.setdefault(event.place.frames(), []).append(event)
        return list(by_frames.values())

    def between(self, first: Event, last: Event) -> list[Event]:
        return self.log[self._positions[first.place.time] + 1 : self._positions[last.place.time]]

    def before(self, event: Event, in_its_pass: bool = False) -> Iterator[Event]:
        """The earlier events that may bear on a gradient, nearest first."""
        return self._walk(range(self._positions[event.place.time] - 1, -1, -1), in_its_pass)

    def after(self, event: Event, in_its_pass: bool = False) -> Iterator[Event]:
        return self._walk(range(self._positions[event.place.time] + 1, len(self.log)), in_its_pass)

    def scaler_of(self, backward: Event) -> Subject | None:
        """That of `scaler.scale(loss).backward()`."""
        scale = self.log[self._positions[backward.place.time] - 1]
        is_its_own = scale.action == "scale" and scale.place.node is receiver(call_of(backward))
        return owner_of(scale) if is_its_own else None

    def builds(self, subject: Subject) -> list[Event]:
        """The calls that may have made it. Empty unless it comes from nothing else."""
        if isinstance(subject.value, Instance):
            return [event for event in self.all("build") if event.subject is subject.value]
        origins = subject.index.origins(subject.node) if subject.node else ()
        if not all(isinstance(origin, ast.Call) for origin in origins):
            return []
        return [Event("build", subject.place._replace(node=origin)) for origin in origins]

    def _walk(self, positions: range, in_its_pass: bool) -> Iterator[Event]:
        for position in positions:
            event = self.log[position]
            if (in_its_pass and event.action == "pass") or not self._is_quiet(event):
                yield event

    def _is_quiet(self, event: Event) -> bool:
        match event.action:
            case "build":
                return True
            case "pass":
                return not may_touch_gradients(index_of(event.place.file), event.place.node)
            case "step":
                return owner_of(event).is_scheduler()
            case "scale" | "checkpoint" | "unseen":
                return self._is_quiet_code(event)
        return False

    def _is_quiet_code(self, event: Event) -> bool:
        index, node = index_of(event.place.file), event.place.node
        if called_name(node) in ("scale", "update") and owner_of(event).is_scaler():
            return True
        match node:
            # In `if limit: clip_grad_norm_(...)`, the clipping has its own event.
            case ast.If(body=[ast.Expr(value=call)], orelse=[]) if call in self._clips:
                node = node.test
        # A jump skips other code of its function.
        if may_touch_gradients(index, index.syntax.scope(node) if has_jump(node) else node):
            return False
        calls = [node] if isinstance(node, ast.Call) else calls_in(node)
        if all(is_inert(index, call) for call in calls):
            return True
        # A forward pass may call any object, such as a model or a criterion, but no imported function.
        is_in_a_module = any(_function_name(frame) == "forward" for frame in event.place.stack())
        if not is_in_a_module and any(is_foreign(index, call) for call in calls):
            return False
        return self._is_in_forward_pass(event)

    def _is_in_forward_pass(self, event: Event) -> bool:
        """Whether the next backward's loss is computed from it."""
        later = map(self.log.__getitem__, range(self._positions[event.place.time], len(self.log)))
        backward = next((other for other in later if other.action == "backward"), None)
        for frame in event.place.stack():
            for goal in backward.place.stack() if backward else ():
                if frame.caller is goal.caller and frame.file is goal.file:
                    return _feeds(index_of(frame.file), frame.node, goal.node)
        return False


def _feeds(index: Index, node: ast.AST, result: ast.AST) -> bool:
    statements = list(statements_in(index.syntax.scope(result)))
    source, goal = index.syntax.statement(node), index.syntax.statement(result)
    return source is goal or (goal in statements and source in feeding(statements[: statements.index(goal)], result))


def _function_name(frame: Moment) -> str:
    return getattr(index_of(frame.file).syntax.scope(frame.node), "name", "")
