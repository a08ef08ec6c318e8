"""Lines up what two runs trained: each gradient, weight and buffer of one with its counterpart in the other."""

import math
from collections.abc import Hashable, Iterator
from itertools import zip_longest

from ...probe.protocol import Backward, Record, Step, Tensor
from ..running.runs import Run
from .pairs import FLOAT32, ZERO, Divergence, Entry, Gap, Pair, Scope, distance, largest_norm
from .readouts import readout_pairs

OPTIMIZER_STATE = "state `"


def entries(expected: Run, found: Run, scope: Scope) -> Iterator[Entry]:
    ours, theirs = _training(expected), _training(found)
    for process, record in ours.items():
        if process in theirs:
            yield from _Pairing(process, record, theirs[process], scope).entries()
        else:
            yield Divergence(f"no gradient is computed{_in(process)}")
    if theirs.keys() - ours.keys():
        yield Divergence("more processes compute gradients than in the reference")


def _training(run: Run) -> dict[str, Record]:
    return {process: record for process, record in run.records.items() if record["backwards"] or record["steps"]}


def _in(process: str) -> str:
    return "" if process == "main" else f" in {process}"


class _Pairing:
    """For one process. Where a run was stopped, only what both runs reached is compared."""

    def __init__(self, process: str, ours: Record, theirs: Record, scope: Scope) -> None:
        self.process, self.where = process, _in(process)
        self.ours, self.theirs, self.scope = ours, theirs, scope
        self.limit = min((record["iterations"] for record in (ours, theirs) if record["stopped"]), default=math.inf)
        self.streams = list(zip_longest(self._streams(ours), self._streams(theirs), fillvalue=[]))

    def entries(self) -> Iterator[Entry]:
        for expected, found in self.streams:
            yield from self._stream(expected, found)
        if self.scope.gradients:
            yield from self._by_hand(accumulates=True)
            # Compiled code takes its `autograd.grad` calls out of sight.
            if not (self.ours["compiled"] and self.ours["steps"]):
                yield from self._by_hand(accumulates=False)
        if self.scope.losses:
            yield from self._losses()
        # DistributedDataParallel overwrites the buffers of the other ranks.
        if self.process in ("main", "rank 0"):
            yield from self._states()
        yield from readout_pairs(self.process, self.ours, self.theirs, self.scope, self.limit)

    def _streams(self, record: Record) -> list[list[Step]]:
        """Each optimizer's own steps, so that the order in which two optimizers take turns does not matter."""
        streams: dict[int, list[Step]] = {}
        settings: dict[int, dict[str, float]] = {}
        for step in record["steps"]:
            number = step["optimizer"]
            if step["settings"] or number not in settings:
                settings[number] = {**settings.get(number, {}), **step["settings"]}
            stream = streams.setdefault(number, [])
            is_skippable = self.scope.gradients and _is_idle(step, stream)
            if step["iteration"] <= self.limit and not is_skippable:
                stream.append({**step, "settings": settings[number]})
        return [stream for _, stream in sorted(streams.items()) if stream]

    def _stream(self, expected: list[Step], found: list[Step]) -> Iterator[Entry]:
        for ours, theirs in zip(expected, found, strict=False):
            if _shapes(ours) != _shapes(theirs):
                yield Divergence(f"an optimizer{self.where} holds other parameters than in the reference")
                return
            yield from self._step(ours, theirs)
        slack = self.ours["stopped"] and self.theirs["stopped"]
        if abs(len(expected) - len(found)) > slack:
            yield Divergence(f"an optimizer{self.where} takes {len(found)} steps, not {len(expected)}")

    def _step(self, ours: Step, theirs: Step) -> Iterator[Pair]:
        key, when = (self.process, ours["optimizer"], ours["step"]), (ours["iteration"], ours["step"])
        parameters = list(enumerate(zip(ours["parameters"], theirs["parameters"], strict=True)))
        scale = largest_norm([parameter["grad"] for parameter in ours["parameters"]])
        for index, (p, q) in parameters:
            if self.scope.gradients and (p["grad"] or q["grad"]):
                what = f"the gradient of `{p['name']}`{self.where}"
                sides = (p["grad"] or ZERO, q["grad"] or ZERO)
                parameter = (self.process, ours["optimizer"], index)
                yield Pair((*key, index), *when, what, *sides, p["epsilon"], scale, "gradient", parameter)
        if ours["settings"] != theirs["settings"]:
            for name in sorted(ours["settings"].keys() & theirs["settings"].keys()):
                sides = ([ours["settings"][name]], [theirs["settings"][name]])
                yield Pair((*key, name), *when, f"the {name}{self.where}", *sides, FLOAT32)
        for index, (p, q) in parameters:
            yield _values((*key, "value", index), when, f"the updated `{p['name']}`{self.where}", p, q)

    def _by_hand(self, accumulates: bool) -> Iterator[Entry]:
        """The gradients that no optimizer consumes."""
        expected, found = _unconsumed(self.ours, accumulates), _unconsumed(self.theirs, accumulates)
        for count, (ours, theirs) in enumerate(zip(expected, found, strict=False)):
            others, when = list(theirs["leaves"]), (ours["iteration"], ours["iteration"])
            scale = largest_norm([leaf["grad"] for leaf in ours["leaves"]])
            for index, leaf in enumerate(ours["leaves"]):
                key, name = (self.process, accumulates, "backward", count, index), f"`{leaf['name']}`{self.where}"
                match = _take_counterpart(leaf, others)
                sides = (leaf["grad"] or ZERO, (match and match["grad"]) or ZERO)
                yield Pair(key, *when, f"the gradient of {name}", *sides, leaf["epsilon"], scale, "gradient")
                if match and accumulates:
                    yield _values((*key, "value"), when, name, leaf, match)
        shorter = self.ours if len(expected) < len(found) else self.theirs
        if len(expected) != len(found) and not shorter["stopped"]:
            calls = "backward passes that no optimizer consumes" if accumulates else "calls of autograd.grad"
            yield Divergence(f"there are {len(found)} {calls}{self.where}, not {len(expected)}")

    def _losses(self) -> Iterator[Pair]:
        expected, found = _losses(self.ours), _losses(self.theirs)
        for iteration, loss in expected.items():
            if iteration <= self.limit:
                sides = ([loss], [found.get(iteration, 0.0)])
                yield Pair((self.process, "loss", iteration), iteration, iteration, "the loss", *sides, FLOAT32)

    def _states(self) -> Iterator[Entry]:
        # With several optimizers, a moved step sees the buffers at another moment. One of the moments has to agree.
        moments: dict[int, list[list[Pair]]] = {}
        for expected, found in self.streams:
            for ours, theirs in zip(expected, found, strict=False):
                pairs = self._state(ours["state"], theirs["state"], ours["iteration"], "")
                moments.setdefault(ours["iteration"], []).append(list(pairs))
        for choices in moments.values():
            yield from min(choices, key=lambda choice: sum(pair.distance for pair in choice))
        yield from self._state(self.ours["state"], self.theirs["state"], self.ours["iterations"], "final ")
        added = set(self.theirs["state_names"]) - set(self.ours["state_names"])
        missing = sorted(set(self.ours["state_names"]) - set(self.theirs["state_names"]))
        if len(missing) > len(added) and self.ours["iterations"] <= self.limit:
            yield Gap(f"the {missing[0]} is gone")

    def _state(self, ours: list[Tensor], theirs: list[Tensor], iteration: int, label: str) -> Iterator[Pair]:
        by_name, our_names = {tensor["name"]: tensor for tensor in theirs}, {tensor["name"] for tensor in ours}
        renamed = [tensor for tensor in theirs if tensor["name"] not in our_names]
        scales: dict[str, float] = {}
        for tensor in ours:
            group = tensor["name"].partition(":")[0]
            scales[group] = max(scales.get(group, 0.0), largest_norm([tensor["value"]]))
        for tensor in ours:
            name = tensor["name"]
            is_optimizers = name.startswith(OPTIMIZER_STATE)
            match = by_name.get(name)
            if match is None and name not in self.theirs["state_names"] and not is_optimizers:
                match = _take_counterpart(tensor, renamed)
            if match is not None and (self.scope.gradients or not is_optimizers):
                # Moments are made of gradients, and share their rounding errors.
                scale = scales[name.partition(":")[0]] if is_optimizers else 0.0
                yield _values(
                    (label, iteration, name), (iteration, iteration), f"the {label}{name}", tensor, match, scale
                )


def _values(key: Hashable, when: tuple[int, int], what: str, ours: Tensor, theirs: Tensor, scale: float = 0.0) -> Pair:
    return Pair(key, *when, what, ours["value"] or ZERO, theirs["value"] or ZERO, ours["epsilon"], scale)


def _shapes(step: Step) -> list[list[int]]:
    return [parameter["shape"] for parameter in step["parameters"]]


def _is_idle(step: Step, earlier: list[Step]) -> bool:
    """Whether a step had no gradient and moved nothing, which is the same as not taking it."""
    gradients = [parameter["grad"] for parameter in step["parameters"]]
    if any(gradient and gradient[0] != 0 for gradient in gradients):
        return False
    if not earlier:
        return not any(gradients)
    return [p["value"] for p in step["parameters"]] == [p["value"] for p in earlier[-1]["parameters"]]


def _losses(record: Record) -> dict[int, float]:
    totals: dict[int, float] = {}
    for event in record["backwards"]:
        if event["accumulates"]:
            totals[event["iteration"]] = totals.get(event["iteration"], 0.0) + (event["loss"] or 0.0)
    return totals


def _unconsumed(record: Record, accumulates: bool) -> list[Backward]:
    """Backward passes that add to each other's gradients count as one, as does the backward of their sum."""
    events: list[Backward] = []
    for event in record["backwards"]:
        if event["accumulates"] != accumulates or event["consumed"]:
            continue
        if event["continues"] and events:
            values = [leaf["value"] for leaf in event["leaves"]]
            earlier = [leaf for leaf in events.pop()["leaves"] if leaf["value"] not in values]
            event = event.copy()
            event["leaves"] = event["leaves"] + earlier
        events.append(event)
    if not record["stopped"]:
        return events
    # The last ones may have been about to be added to, or consumed.
    settled = [event for event in events if event["iteration"] < record["iterations"]]
    return settled if settled or record["steps"] else events[:1]


def _take_counterpart(tensor: Tensor, others: list[Tensor]) -> Tensor | None:
    """Tensors with no name or order that survives a patch are told apart by their values."""

    def gap(other: Tensor) -> tuple[float, ...]:
        return tuple(distance(tensor[part] or ZERO, other[part] or ZERO) for part in ("value", "grad"))

    match = min((other for other in others if other["shape"] == tensor["shape"]), key=gap, default=None)
    if match is not None:
        others.remove(match)
    return match
