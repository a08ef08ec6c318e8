"""Pairs what training changes besides the optimizers' weights: buffers, and weights such as a moving average."""

import math
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from ...probe.protocol import Tensor
from ..comparing.pairs import ZERO, take_counterpart
from ..running.runs import Run
from .ranks import Runs, configurations, trainers

# By iteration, and then by the name that the probe gives, such as "buffer running_mean of BatchNorm2d 1".
States = dict[int, dict[str, Tensor]]


class Buffers(NamedTuple):
    first: str
    second: str
    module: str  # as the first program names it
    member: str

    @property
    def name(self) -> str:
        return f"{self.module}.{self.member}"


def states_of(run: Run) -> States:
    """Those of rank 0. DistributedDataParallel overwrites the buffers of the others."""
    steps = next((record["steps"] for record in trainers(run).values()), [])
    return {step["iteration"]: {each["name"]: each for each in step["state"]} for step in steps}


def paired_buffers(runs: Runs, offsets: tuple[int, int]) -> Iterator[Buffers]:
    """By name where both have the same, and else by value."""
    states = states_of(runs[0]), states_of(runs[1])
    changing = _changing(states[0]), _changing(states[1])
    ours, theirs = (each.get(offset + 1, {}) for each, offset in zip(states, offsets, strict=True))
    modules = configurations(runs[0])[0]["modules"]
    unpaired = [tensor for name, tensor in theirs.items() if name in changing[1]]
    for name, tensor in ours.items():
        if ours.keys() == theirs.keys():
            other = theirs[name]
        else:
            other = take_counterpart(tensor, unpaired) if name in changing[0] else None
        if other and other["shape"] == tensor["shape"] and (name in changing[0] or other["name"] in changing[1]):
            member, _, label = name.partition(" ")[2].partition(" of ")
            yield Buffers(name, other["name"], modules.get(label, label), member)


def _changing(states: States) -> set[str]:
    """Counters are left out, since accumulation has more forward passes by right."""
    values: defaultdict[str, set[float]] = defaultdict(set)
    for tensor in (tensor for state in states.values() for tensor in state.values()):
        norm, projection, *_ = tensor["value"] or ZERO
        is_counter = math.prod(tensor["shape"]) == 1 and norm.is_integer()
        values[tensor["name"]].add(0.0 if is_counter else projection)
    return {name for name, seen in values.items() if len(seen) > 1}
