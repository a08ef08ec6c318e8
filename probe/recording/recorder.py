"""Records what every run is judged by: the gradients that are consumed, the weights and the other state."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Protocol

import torch

from .. import places, torch_api
from ..comparing import without
from ..comparing.weights import WeightsByValue
from ..failures import describe_failure
from ..log.graph import Graph
from ..patches import Patches
from ..protocol import NO_WINDOW, Backward, Plan, Record, Step, Tensor, gradient_size, step_key, steps_before
from ..threads import Threads
from ..vocabulary import OTHER
from . import holders
from .backwards import BackwardLog
from .captures import Captures
from .iterations import IterationCounter, is_recorded
from .perturbation import Jittering, Perturbation
from .sketch import Sketches
from .state import State, gradient_of, parameters_of, settings_of

RunBackward = Callable[[Any, bool], Any]
FAR = 1e-2  # relatively, from the gradient that the plan expects


class Listener(Protocol):
    def backward(self, run: RunBackward, roots: Any, retain: bool, graph: Graph, accumulates: bool) -> Any: ...

    def before_step(self, parameters: list[torch.Tensor]) -> None: ...

    def after_step(self, parameters: list[torch.Tensor], step: Step | None) -> None:
        """`step` is None if the optimizer skipped it."""
        ...


class Recorder:
    # How to refer to the program's objects. A run of safegrad's own keeps them, so that no id is used twice.
    hold = staticmethod(torch_api.strongly)
    sketches_class = Sketches
    backwards_class = BackwardLog

    def __init__(self, plan: Plan, record: Record, at_horizon: Callable[[], None]) -> None:
        self.record = record
        self.at_horizon = at_horizon
        self.creates_graphs = "create-graph" in plan["interventions"]
        self.intended = plan["intended"]
        self.window = plan["window"]
        self.expected = plan["expected"]
        self.steps_before = steps_before(plan)
        self.batch_size = 0  # that of a saved step, while it is replayed
        self.listener: Listener | None = None
        self.on_backward: Callable[[], None] = lambda: None  # for the host
        self.threads = Threads(record)
        self.counter = IterationCounter(plan, record, at_horizon)
        self.perturbation = Perturbation(plan, record)
        self.by_value = WeightsByValue(self) if plan["comparing"] else None
        self.without = plan["comparing"]["without"] if plan["comparing"] else []
        self.jittering = Jittering(plan, self.by_value.sort if self.by_value else lambda _: None)
        self.sketches = self.sketches_class()
        self.captures = Captures(self._replay_steps)

        # Optimizers go by number, in the order in which they were built. Tensors go by id.
        self.optimizers: torch_api.ByIdentity[int] = torch_api.ByIdentity()
        self.step_counts: list[int] = []
        self.settings: dict[int, dict[str, float]] = {}  # each optimizer's, at its last step
        self.owners: dict[int, int] = {}  # each parameter's optimizer
        self.state = State(self.owners, self.sketches, self.hold)
        self.names: torch_api.ByIdentity[str] = torch_api.ByIdentity()

        self.backwards = self.backwards_class(record, self.sketches, self.name)
        self.consumed: list[Tensor] = []  # by the step under way
        # A fork that has not trained has only its parent's tensors, and may not touch those that are on a GPU.
        self.is_idle_fork = False
        self.is_skipping = False
        self.is_stepping = False  # but for a step with a closure, which runs the program's own code
        self.ignored: set[int] = set()  # leaves whose gradients mean nothing
        # The leaves of the backward under way, with those of the backward passes inside it.
        self.nested_leaves: list[torch.Tensor] | None = None

    def install(self, patches: Patches) -> None:
        self._follow_training(patches)
        torch_api.watch_gathering(patches)
        self.state.install(patches)
        self.jittering.install(patches)
        if self.by_value:
            self.by_value.install(patches)
            without.remove(patches, self.without, self.by_value.found)

        def watched(add_param_group: Any, optimizer: Any, param_group: Any) -> None:
            add_param_group(optimizer, param_group)
            self._note_group(optimizer, optimizer.param_groups[-1])

        patches.wrap(torch.optim.Optimizer, "add_param_group", watched)

    def _follow_training(self, patches: Patches) -> None:
        torch_api.load_compiler()
        torch_api.allow_swaps(patches)
        self.threads.install(patches)
        exempt_backward = torch_api.intercept_backward(patches, self.backward_in_turn, self.creates_graphs)
        exempt_steps = torch_api.watch_steps(patches, self._meet_step, self.after_step)
        exempt_backward()
        exempt_steps()
        self.captures.install(patches)
        torch_api.watch_schedulers(patches, self.state.schedulers.append)

    def _note_group(self, optimizer: Any, group: Any) -> None:
        number = self._number(optimizer)
        self.owners.update(dict.fromkeys(map(id, parameters_of(optimizer)), number))
        self.perturbation.adopt(number, group["params"])
        self.jittering.reach(0, group["params"])

    def adopt(self, thing: Any) -> bool:
        """Takes up a module or an optimizer. False if it is known already."""
        if issubclass(type(thing), torch.nn.Module):
            return self.state.adopt(thing)
        if thing in self.optimizers:
            return False
        for group in thing.param_groups:
            self._note_group(thing, group)
        return True

    @property
    def iteration(self) -> int:
        """The one under way, from 1. It may be one too high where optimizers take turns."""
        # Without an optimizer, a backward counts its iteration as it begins.
        if self.nested_leaves is not None and not self.step_counts:
            return self.counter.iterations
        return self.counter.iterations + 1

    @property
    def step(self) -> int:
        """As the user counts: a backward belongs to the next step of the optimizer that holds its leaves."""
        leaves = self.nested_leaves or ()
        owners = {self.owners[id(leaf)] for leaf in leaves if id(leaf) in self.owners}
        return self.steps_before + min((self.step_counts[owner] + 1 for owner in owners), default=self.iteration)

    def name(self, tensor: torch.Tensor) -> str:
        """The shortest expression for a tensor. One search names every tensor that it meets."""
        if tensor not in self.names:
            for frame in list(places.user_frames())[: places.DEPTH]:
                for route in holders.routes(frame):
                    expression, held = route[-1]
                    self.names[held] = self.names.get(held) or expression
            self.names[tensor] = self.names.get(tensor) or f"a tensor of shape {list(tensor.shape)}"
        return self.names[tensor]

    def optimizer(self, number: int) -> Any:
        """None once it is gone."""
        return next((each for each, its_number in self.optimizers.items() if its_number == number), None)

    def owners_of(self, weights: Iterable[torch.Tensor]) -> frozenset[int]:
        numbers = map(self.owners.get, map(id, weights))
        return frozenset(number for number in numbers if number is not None)

    def _number(self, optimizer: Any) -> int:
        if optimizer not in self.optimizers:
            number = len(self.step_counts)
            self.optimizers[optimizer] = number
            self.state.optimizers.append((number, self.hold(optimizer)))
            self.step_counts.append(0)
            self.counter.note_optimizer()
        return self.optimizers[optimizer]

    def backward_in_turn(self, *arguments: Any) -> Any:
        with self.threads:
            return self._backward(*arguments)

    def _backward(self, run: RunBackward, roots: Any, retain: bool, inputs: Any, accumulates: bool) -> Any:
        tensors = [root for root in roots if isinstance(root, torch.Tensor)]
        if not tensors or any(map(torch_api.is_traced, tensors)):
            return run(roots, retain)
        with torch_api.unobserved():
            graph = Graph(tensors, inputs)
            if self.by_value:
                self.by_value.note_graph(graph)
        if self.nested_leaves is not None:
            # Reentrant checkpointing runs a backward inside the backward.
            self.nested_leaves += graph.leaves
            return run(roots, retain)

        self.is_idle_fork = False
        self.on_backward()
        leaves = graph.leaves
        if torch_api.is_capturing():
            with self._outermost(leaves):
                return self._run_backward(run, roots, retain, graph, accumulates)
        is_by_hand = not any(id(leaf) in self.owners for leaf in leaves)
        self.counter.before_backward(accumulates, is_by_hand)
        records = self._records(self.counter.iterations + bool(self.step_counts))
        with torch_api.unobserved():
            self.backwards.sketch_unconsumed()
            continues = records and accumulates and is_by_hand and self.backwards.continues(leaves)

        with self._outermost(leaves):
            iteration = self.iteration
            result = self._run_backward(run, roots, retain, graph, accumulates)

        with torch_api.unobserved():
            loss = _scalar(tensors)
            if accumulates:
                self.perturbation.note_loss(loss)
            if not records:
                self._pass_over(loss)
                return result
            event = Backward(
                iteration=iteration,
                accumulates=accumulates,
                consumed=False,
                continues=continues,
                loss=loss,
                leaves=[],
            )
            if accumulates:
                self._note_backward(event, [(leaf, gradient_of(leaf)) for leaf in leaves], is_by_hand)
            else:
                self._note_backward(event, list(zip(inputs, result)), is_by_hand)
            self.sketches.settle()
        return result

    def _run_backward(self, run: RunBackward, roots: Any, retain: bool, graph: Graph, accumulates: bool) -> Any:
        if self.listener is None or torch_api.in_transform():
            return run(roots, retain)
        return self.listener.backward(run, roots, retain, graph, accumulates)

    def _records(self, iteration: int) -> bool:
        return is_recorded(iteration, self.window)

    def _pass_over(self, loss: float | None) -> None:
        self.backwards.pass_over()
        if self.window == NO_WINDOW and loss is not None and not math.isfinite(loss):
            # The run that looks for a crash has to report this too.
            self.window = self.counter.iterations

    @contextlib.contextmanager
    def _outermost(self, leaves: list[torch.Tensor]) -> Iterator[None]:
        self.nested_leaves = leaves
        try:
            yield
        except RuntimeError as error:
            # Noted here, because the program or its launcher may swallow the exception.
            failure = describe_failure(error, self.step, self.iteration)
            here = places.here()
            if failure["kind"] != OTHER and places.key(here) not in self.intended:
                failure["stack"] = places.resolve(here)
                self.record["caught"].setdefault(places.key(here), failure)
            raise
        finally:
            self.nested_leaves = None

    def _note_backward(self, event: Backward, pairs: list[Any], is_by_hand: bool) -> None:
        """`pairs` has each leaf with its gradient."""
        pairs = [(leaf, grad) for leaf, grad in pairs if self._is_meaningful(leaf)]
        if is_rank():
            self.record["process"] = f"rank {torch.distributed.get_rank()}"
        self._note_devices([leaf for leaf, _ in pairs])

        self.state.keep_alive()
        if event["accumulates"]:
            expects_step = all(self._has_been_stepped(leaf) for leaf, _ in pairs)
            self.backwards.add_accumulating(event, pairs, expects_step, is_by_hand)
        else:
            self.backwards.add_returning(event, pairs)

    def _has_been_stepped(self, leaf: torch.Tensor) -> bool:
        return id(leaf) in self.owners and self.step_counts[self.owners[id(leaf)]] > 0

    def _is_meaningful(self, leaf: Any) -> bool:
        return isinstance(leaf, torch.Tensor) and id(leaf) not in self.ignored

    def _note_devices(self, tensors: list[torch.Tensor]) -> None:
        devices = {tensor.device.type for tensor in tensors}
        self.record["devices"] = sorted(devices.union(self.record["devices"]))

    def _meet_step(self, optimizer: Any, args: Any, kwargs: Any) -> Any:
        return torch_api.after_closure(args, kwargs, self.before_step) or self.before_step(optimizer, args, kwargs)

    def before_step(self, optimizer: Any, args: Any, kwargs: Any) -> None:
        self.threads.__enter__()
        self.is_idle_fork = False
        number = self._number(optimizer)
        self.is_stepping = not torch_api.has_closure(args, kwargs)
        with torch_api.unobserved():
            if torch_api.is_capturing():
                self.captures.optimizers.append(optimizer)
            self.is_skipping = torch_api.is_capturing() or torch_api.skips_step(optimizer)
            if not self.is_skipping:
                count = self.step_counts[number]
                self.counter.before_step(number, count)
                self._note_gradients(optimizer)
                self.perturbation.before_step(number, count + 1, parameters_of(optimizer))
            if self.listener and self.is_stepping:
                self.listener.before_step(parameters_of(optimizer))

    def _note_gradients(self, optimizer: Any) -> None:
        weights = parameters_of(optimizer)
        if self.by_value:
            self.by_value.before_step(optimizer, weights)
        if not self._records(self.counter.iterations):
            return
        self.consumed = []
        for weight in weights:
            gradient = torch_api.unscaled(gradient_of(weight), optimizer) if self.by_value else gradient_of(weight)
            self.consumed.append(self.sketches.describe("", weight, gradient, with_value=False))
            if self.by_value:
                self.by_value.note_gradient(weight, gradient)

    def after_step(self, optimizer: Any, args: Any, kwargs: Any) -> None:
        self.is_stepping = False
        with torch_api.unobserved():
            step = None
            if not self.is_skipping:
                step = self._note_step(optimizer, torch_api.has_closure(args, kwargs))
            if self.listener:
                self.listener.after_step(parameters_of(optimizer), step)
        self.threads.__exit__()

    def _replay_steps(self, optimizers: list[Any], replay: Callable[[], None]) -> None:
        """A CUDA graph computes its gradients and steps in one go, as a step with a closure does."""
        with self.threads, torch_api.unobserved():
            for optimizer in optimizers:
                number = self._number(optimizer)
                self.counter.before_step(number, self.step_counts[number])
            replay()
            for optimizer in optimizers:
                self._note_step(optimizer, has_closure=True)

    def _note_step(self, optimizer: Any, has_closure: bool) -> Step:
        number = self._number(optimizer)
        parameters = parameters_of(optimizer)
        self.step_counts[number] += 1
        count = self.step_counts[number]
        if has_closure:
            # A closure computes the gradients during the step.
            self._note_gradients(optimizer)
            self.perturbation.measure(number, count, parameters)
        if self.record["slope"]:
            # A nudged run exists only to measure that.
            self.at_horizon()
        self.perturbation.after_step(number, count, parameters)
        self.jittering.reach(self.counter.iterations, parameters)

        self.backwards.note_step(parameters)

        iteration = self.counter.iterations
        count += self.steps_before
        step = Step(
            step=count, iteration=iteration, optimizer=number, settings={}, parameters=[], state=[], by_value=[]
        )
        if self._records(iteration):
            self._record_step(step, optimizer)
        else:
            self.record["is_sampled"] = True
        return step

    def _record_step(self, step: Step, optimizer: Any) -> None:
        parameters = parameters_of(optimizer)
        step["parameters"] = [self.sketches.describe(self.name(parameter), parameter, None) for parameter in parameters]
        for weight, before in zip(step["parameters"], self.consumed):
            weight["grad"] = before["grad"]
        step["settings"] = self._changed_settings(step["optimizer"], optimizer)
        step["state"] = self._state_at(step["iteration"])
        if self.by_value:
            step["by_value"] = self.by_value.after_step(optimizer)
        self.record["steps"].append(step)
        self._note_devices(parameters)
        self.sketches.settle()

        expected = self.expected.get(step_key(step))
        if expected is not None and not math.isclose(gradient_size(step), expected, rel_tol=FAR):
            self.record["parted"] = True
            self.at_horizon()

    def _state_at(self, iteration: int) -> list[Tensor]:
        return self.state.at_step(iteration)

    def _changed_settings(self, number: int, optimizer: Any) -> dict[str, float]:
        earlier = self.settings.get(number, {})
        settings = settings_of(optimizer)
        self.settings[number] = settings
        return {name: value for name, value in settings.items() if earlier.get(name) != value}

    def finish(self) -> None:
        self.record["dynamo_graphs"] = torch_api.dynamo_graphs()
        self.record["suppresses_errors"] = torch_api.suppresses_errors()
        self.record["compiled"] = self.record["compiled"] or torch_api.has_compiled()
        # After an error on a GPU, reading any tensor may raise again.
        if self.record["failure"] is None and not self.is_idle_fork:
            self.backwards.sketch_unconsumed()
            if not self.record["stopped"]:
                self.record["state"] = self.state.at_end()
        self.record["state_names"] = sorted(self.state.names)
        try:
            self.sketches.settle()
        except RuntimeError:
            if self.record["failure"] is None:
                raise


def is_rank() -> bool:
    return torch.distributed.is_available() and torch.distributed.is_initialized()


def _scalar(roots: list[torch.Tensor]) -> float | None:
    is_scalar = len(roots) == 1 and roots[0].numel() == 1 and not torch_api.in_transform()
    if not is_scalar or not torch_api.has_values(roots[0]):
        return None
    with torch_api.aside():
        return float(torch_api.parts(roots[0].detach())[0].real.sum())
