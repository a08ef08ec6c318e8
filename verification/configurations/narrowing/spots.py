"""Where two runs part, and how to name the calls there."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Literal

from ....probe.comparing.format import Operation
from ....probe.protocol import Stack
from .matching import Flow, Node, call_of

Part = Literal["start", "forward", "backward", "update", "state", "length"]
Cause = Literal["data", "weights", "random", "factor", "settings", "optimizer-state", "precision", "compilation"]
Role = Literal["computed", "rearranged", "backward", "written", "step", "compiled"]
Flows = tuple[Flow, Flow]
MOST_SPOTS = 2  # of one run


@dataclass(frozen=True)
class Spot:
    """A call that one of the runs makes."""

    side: int
    stack: Stack
    role: Role = "computed"
    module: str = ""
    call: str = ""  # the operation, with its plain arguments


@dataclass(frozen=True)
class Location:
    part: Part
    spots: tuple[Spot, ...] = ()
    cause: Cause | None = None
    detail: str = ""


def spot_at(side: int, operation: Operation, stack: Stack, role: Role = "computed") -> Spot:
    return Spot(side, stack, role, operation["module"], f"{operation['name']}({operation['arguments']})")


def spot_of(side: int, node: Node, role: Role = "computed") -> Spot:
    return spot_at(side, node.operation, node.stack, role)


def order_of(node: Node) -> int:
    return node.order


def is_own(node: Node, other: Flow) -> bool:
    """Whether the other run never makes this call."""
    return call_of(node.operation, node.stack) not in other.calls


def behind(tops: Iterable[Node], takes: Callable[[Node], bool]) -> set[Node]:
    reached: set[Node] = set()
    pending = list(tops)
    while pending:
        node = pending.pop()
        if node not in reached and takes(node):
            reached.add(node)
            pending += node.inputs
    return reached
