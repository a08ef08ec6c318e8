"""`zero_grad`, backward, clipping and the step in an order that cannot work."""

import ast
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

from ...faults.loop_order.rule import DISCARDED, EARLY_STEP, IDLE_CLIP, SCALED_CLIP, UNCLEARED
from ...probe.torch_facts import CLIPPERS
from ...source.text import SourceFile, Sources
from ..flow.evidence import Event, Sighting
from ..flow.machine import Machine
from ..flow.values import UNKNOWN, Instance
from ..index import index_of
from ..syntax import Function, argument, import_path, imports_in, is_true, keyword, receiver
from .control import guards, has_word, innermost_loop, may_expect_error, repeats, runs_on_each_pass
from .effects import INERT_LIBRARIES, may_touch_gradients
from .timeline import Subject, Timeline, call_of, model_in, optimizer_of, owner_of

# A hook can consume or set gradients in the middle of a backward or a step.
HOOKS = ("register_hook", "register_post_accumulate_grad_hook", "register_step_pre_hook")
# These clear gradients, replace the weights that hold them, or run code that is not in sight.
CLEARING = ("zero_grad", "grad", "_grad", "to_empty", "swap_tensors", "exec", "import_module")
# A threshold this large is there to measure the norm, or allows for a loss scale.
LARGE_THRESHOLD = 1000


def calls_to_reach(file: SourceFile) -> list[ast.Call]:
    if ".backward(" not in file.text or ".step(" not in file.text:
        return []
    return [call for name in ("step", "backward", *CLIPPERS) for call in index_of(file).calls_named(name)]


def sightings(run: Machine) -> Iterator[Sighting]:
    if not any(event.action == "backward" for event in run.log):
        return
    timeline = Timeline(run.log)
    for events in timeline.visits("step"):
        place = events[0].place
        optimizer = optimizer_of(events[0])
        if optimizer and not has_word(place, *HOOKS) and not may_expect_error(optimizer.index, place.node):
            yield from Step(timeline, events, optimizer).sightings(run.project.sources)


@dataclass
class Step:
    """A call of `step` in the source, with each time that the run came to it by the same calls."""

    timeline: Timeline
    visits: list[Event]
    optimizer: Subject  # That of the first visit.

    def sightings(self, sources: Sources) -> Iterator[Sighting]:
        if self.optimizer.is_torch_optimizer():
            yield from self._uncleared(sources)
        for visit in self.visits:
            yield from self._scaled_clip(visit)
            yield from self._idle_clip(visit)
        # Where a function clears, steps and then runs its backward, a second call looks like the other fault.
        empty = next(filter(None, map(self._empty_step, self.visits)), None)
        if empty and self._is_the_training_step() and not self._is_ever_given_gradients():
            yield empty

    def _is_the_training_step(self) -> bool:
        """Whether it is the optimizer's only step, and can be repeated. Any other may only set up its state."""
        index, node = self.optimizer.index, self.optimizer.place.node
        if not index.syntax.loop_of(node) and not isinstance(index.syntax.scope(node), Function):
            return False
        others = (call for call in index.method_calls("step") if call is not node)
        named = (value for call in others for value in (receiver(call), *call.args[:1]))
        if any(map(self.optimizer.is_named_by, named)):
            return False
        return all(step.place.node is node for step in self._steps_of_the_optimizer)

    @cached_property
    def _steps_of_the_optimizer(self) -> list[Event]:
        known = self.optimizer.value
        if not isinstance(known, Instance):
            return [step for step in self.timeline.all("step") if step.place.node is self.optimizer.place.node]
        return [step for step in self.timeline.all("step") if known in (step.subject, *step.call.args[:1])]

    def _is_ever_given_gradients(self) -> bool:
        """Whether some call of it has gradients, as where one helper steps for a warm-up and for the training."""
        steps = self._steps_of_the_optimizer
        empty = {step.place.frames() for step in steps if self._clearing_before(step)}
        return any(step.place.frames() not in empty for step in steps)

    def _empty_step(self, step: Event) -> Sighting | None:
        """`backward; zero_grad; step`, or `zero_grad; step; backward`."""
        clear = self._clearing_before(step)
        if clear is None:
            return None
        certain = self.optimizer.is_torch_optimizer()
        wasted = _first_backward(self.timeline.before(clear, in_its_pass=True))
        if wasted and all(event.action != "pass" for event in self.timeline.between(clear, step)):
            return Sighting(DISCARDED, {"cleared": clear.place, "read": wasted.place}, certain=certain)
        if late := _first_backward(self.timeline.after(step, in_its_pass=True)):
            return Sighting(EARLY_STEP, {"step": step.place, "read": late.place}, certain=certain)
        return None

    def _clearing_before(self, step: Event) -> Event | None:
        for event in self.timeline.before(step):
            if self._clears(event, step, beside=step):
                return event
            if _may_set_gradients(event):
                break
        return None

    def _clears(self, event: Event | None, step: Event, beside: Event) -> bool:
        """Whether the event clears every gradient that the step would consume, and runs whenever `beside` does."""
        if event is None or event.action != "clear":
            return False
        if not guards(event.place.stack()) <= guards(beside.place.stack()):
            return False
        owners = (optimizer_of(step), self._model_of(step))
        return any(owner and owner.is_same(owner_of(event)) for owner in owners)

    def _model_of(self, step: Event) -> Subject | None:
        """The `net` of `SGD(net.parameters())`, if the optimizer gets no other weights."""
        optimizer = optimizer_of(step)
        match self.timeline.builds(optimizer) if optimizer else None:
            case [build] if not any(has_word(event.place, "add_param_group") for event in (build, step)):
                model = model_in(build.place, build.call.get(0, "params"), "params")
                # It is named where the optimizer is built, and is asked about beside the step.
                return replace(model, place=model.place._replace(caller=step.place.caller))
        return None

    def _idle_clip(self, step: Event) -> Iterator[Sighting]:
        """`zero_grad; clip; backward`, or `step; clip; zero_grad`."""
        log, position = self.timeline.log, self.visits.index(step)
        previous, _, following = [log[0], *self.visits, log[-1]][position : position + 3]
        around = [previous, *self.timeline.between(previous, following), following]
        clips = [event for event in around if event.action == "clip"]
        if len({clip.place.frames() for clip in clips}) != 1:
            return
        for clip in clips:
            before, after = next(self.timeline.before(clip), None), next(self.timeline.after(clip), None)
            is_early = self._clears(before, step, beside=clip) and after is not None and after.action == "backward"
            is_late = before is step and self._clears(after, step, beside=clip)
            if (is_early or is_late) and not _is_measured(clip) and self._concerns(clip, step):
                yield Sighting(IDLE_CLIP, {"clipped": clip.place}, certain=self.optimizer.is_torch_optimizer())

    def _concerns(self, clip: Event, step: Event) -> bool:
        """Whether the clipping can only be meant for this step's weights."""
        if not self._is_the_training_step():
            return False
        model = self._model_of(step)
        if model and model.is_same(model_in(clip.place, clip.call.get(0, "parameters"), "parameters")):
            return True
        stepped = filter(None, map(optimizer_of, self.timeline.all("step")))
        owners = [*map(owner_of, self.timeline.all("clear")), *filter(Subject.is_torch_optimizer, stepped)]
        cleared = map(receiver, self.optimizer.index.method_calls("zero_grad"))
        is_alone = all(self.optimizer.is_same(owner) for owner in owners)
        return is_alone and all(map(self.optimizer.is_named_by, cleared))

    def _scaled_clip(self, step: Event) -> Iterator[Sighting]:
        """`scaler.scale(loss).backward(); clip; scaler.step(opt)`"""
        earlier = self.timeline.before(step, in_its_pass=True)
        clip = next(earlier, None) if call_of(step).args else None
        backward = next(earlier, None) if clip and clip.action == "clip" else None
        if not clip or not backward or backward.action != "backward":
            return
        scaler = self.timeline.scaler_of(backward)
        if not scaler or not scaler.is_same(owner_of(step)):
            return
        makers = [call_of(build) for build in self.timeline.builds(scaler)]
        switches = [keyword(maker, "enabled") for maker in makers]
        if any(isinstance(switch, ast.Constant) and not switch.value for switch in switches):
            return
        if not _may_allow_for_scale(clip, makers):
            certain = bool(makers) and all(map(_is_switched_on, makers))
            yield Sighting(SCALED_CLIP, {"clipped": clip.place}, certain=certain)

    def _uncleared(self, sources: Sources) -> Iterator[Sighting]:
        """`backward; step; backward; step`, in a program in which nothing can clear a gradient."""
        if len(self.visits) < 2 or not self._outlives_its_pass():
            return
        first, second, *_ = self.visits
        backwards = [event for event in self.timeline.between(first, second) if event.action == "backward"]
        seen: set[SourceFile] = set()
        if backwards and not any(_may_clear(frame.file, sources, seen) for frame in first.place.stack()):
            yield Sighting(UNCLEARED, {"step": first.place, "read": backwards[0].place})

    def _outlives_its_pass(self) -> bool:
        """Whether one optimizer, which the program builds, steps on each pass of a loop."""
        optimizer, index = self.optimizer, self.optimizer.index
        found = innermost_loop(optimizer.place)
        if not found or not repeats(index_of(found.file), found.loop) or not runs_on_each_pass(optimizer.place):
            return False
        second = optimizer_of(self.visits[1])
        if not second or not optimizer.is_same(second):
            return False
        if isinstance(optimizer.value, Instance):
            return True
        builds = [build.place.node for build in self.timeline.builds(optimizer)]
        bindings = index.bindings(optimizer.node) if optimizer.node else []
        if not builds or any(index.syntax.is_within(node, found.loop) for node in (*builds, *bindings)):
            return False
        # A function that the loop calls could build it anew.
        return len(bindings) == 1 or {index.syntax.scope(node) for node in bindings} == {index.syntax.scope(found.loop)}


def _may_set_gradients(event: Event) -> bool:
    if event.action == "step":
        optimizer = optimizer_of(event)
        return optimizer is None or not optimizer.is_torch_optimizer()
    return event.action not in ("clear", "clip", "unscale")


def _first_backward(events: Iterator[Event]) -> Event | None:
    """The first backward among the events. None if something else that may set gradients comes before it."""
    first = next(filter(_may_set_gradients, events), None)
    return first if first and first.action == "backward" else None


def _is_measured(clip: Event) -> bool:
    return not isinstance(index_of(clip.place.file).parents[clip.place.node], ast.Expr)


def _is_switched_on(scaler: ast.Call) -> bool:
    has_hidden_options = len(scaler.args) > 1 or any(given.arg is None for given in scaler.keywords)
    switch = keyword(scaler, "enabled")
    return not has_hidden_options and (switch is None or is_true(switch))


def _may_allow_for_scale(clip: Event, scalers: list[ast.Call]) -> bool:
    index, call = index_of(clip.place.file), call_of(clip)
    name = "max_norm" if keyword(call, "max_norm") else "clip_value"
    threshold = argument(call, 1, name)
    if threshold is None or has_word(clip.place, "get_scale", "_scale", "_get_scale_async"):
        return True
    # A property can unscale, and a run on an unknown `self` sees no call there.
    if any(may_touch_gradients(index, given) for given in (*call.args, *call.keywords)):
        return True
    scales = [scale for scaler in scalers if (scale := keyword(scaler, "init_scale"))]
    if any(isinstance(scale, ast.Constant) and scale.value == 1 for scale in scales):
        return True
    known = clip.call.get(1, name, UNKNOWN)
    if isinstance(known, int | float) and known >= LARGE_THRESHOLD:
        return True
    for origin in index.origins(threshold):
        match origin:
            case ast.Constant(value=int(value) | float(value)):
                if value >= LARGE_THRESHOLD:
                    return True
            # An option, as in `args.clip`. It can hold a multiple of the scale only if the program fixes that.
            case ast.Attribute() | ast.Subscript() | ast.arg():
                if scales or _is_measured(clip) or index.qualified(origin):
                    return True
            case _:
                return True
    return False


def _may_clear(file: SourceFile, sources: Sources, seen: set[SourceFile]) -> bool:
    """Whether the file or anything that it imports may."""
    if file in seen:
        return False
    seen.add(file)
    if index_of(file).has_word(*CLEARING):
        return True
    for statement, alias in imports_in(file.tree):
        module = import_path(statement, alias).partition(".")[0]  # Empty for a relative import.
        neighbour = sources.get(file.path.parent / f"{module}.py")
        if _may_clear(neighbour, sources, seen) if neighbour else module not in INERT_LIBRARIES:
            return True
    return False
