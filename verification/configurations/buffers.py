"""Pairs what training changes besides the optimizers' weights: buffers, and weights such as a moving average."""

import math
from collections import defaultdict
from collections.abc import Iterator
from itertools import product
from typing import NamedTuple

from ...probe.protocol import Tensor
from ..comparing.pairs import ZERO, distance
from ..running.runs import Run
from .ranks import Runs, configurations, trainers

# By iteration, and then by the name that the probe gives, such as "buffer running_mean of BatchNorm2d 1".
States = dict[int, dict[str, Tensor]]
LARGEST = 1e300  # the distance to a tensor that is not finite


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
    """By name where both have it, and else by their values over all the steps."""
    states = states_of(runs[0]), states_of(runs[1])
    changing = _changing(states[0]), _changing(states[1])
    names = _names(runs[0], states[0]), _names(runs[1], states[1])
    steps = [iteration - offsets[0] for iteration in states[0] if iteration > offsets[0]]
    at_steps = [(states[0][offsets[0] + step], states[1].get(offsets[1] + step, {})) for step in steps]

    def apart(first: str, second: str) -> float:
        """Infinite unless they can be compared."""
        tensors = [(ours[first], theirs[second]) for ours, theirs in at_steps if first in ours and second in theirs]
        if not tensors or any(one["shape"] != other["shape"] for one, other in tensors):
            return math.inf
        return sum(min(distance(one["value"] or ZERO, other["value"] or ZERO), LARGEST) for one, other in tensors)

    by_name = {name: second for second, name in names[1].items()}
    namesakes = {first: by_name[name] for first, name in names[0].items() if name in by_name}
    candidates = [(0.0, *each) for each in namesakes.items() if each[0] in changing[0] or each[1] in changing[1]]
    renamed = product(sorted(changing[0] - namesakes.keys()), sorted(changing[1] - set(namesakes.values())))
    candidates += sorted((apart(first, second), first, second) for first, second in renamed)

    taken: tuple[set[str], set[str]] = set(), set()
    for _, first, second in candidates:
        if first not in taken[0] and second not in taken[1] and apart(first, second) < math.inf:
            taken[0].add(first)
            taken[1].add(second)
            yield Buffers(first, second, *names[0][first])


def _names(run: Run, states: States) -> dict[str, tuple[str, str]]:
    """The module of each, as the program names it, and its member."""
    modules = configurations(run)[0]["modules"]
    names = {}
    for name in (name for state in states.values() for name in state):
        member, _, label = name.partition(" ")[2].partition(" of ")
        names[name] = modules.get(label, label), member
    return names


def _changing(states: States) -> set[str]:
    """Counters are left out, since accumulation has more forward passes by right."""
    values: defaultdict[str, set[float]] = defaultdict(set)
    for tensor in (tensor for state in states.values() for tensor in state.values()):
        norm, projection, *_ = tensor["value"] or ZERO
        is_counter = math.prod(tensor["shape"]) == 1 and norm.is_integer()
        values[tensor["name"]].add(0.0 if is_counter else projection)
    return {name for name, seen in values.items() if len(seen) > 1}
