"""Stands around the `forward` and the `backward` of each custom Function that is not torch's own."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from ...probe import places, torch_api
from ...probe.log.history import Operation, Storage, between, map_tensors, tensors_in, tick
from ...probe.observer import Observer, Trace
from ...probe.patches import Patches
from ...probe.tracing.fault_log import Suspicion
from ...probe.vocabulary import Fact, Kind, Role
from . import signature
from .rule import KEPT_ON_CONTEXT, NOT_DIRTY, SAVED_TOO_EARLY, WRITES_GRADIENT, WRONG_COUNT, WRONG_SHAPE

PASS = "_safegrad_pass"  # the attribute of `ctx` that holds a `Pass`
OVERLAP_ERROR = "refers to a single memory location"
MAY_WANT_THE_RESULT = Suspicion("open", "its backward may be written for the value that replaces it")


@dataclass
class Kept:
    """A tensor on `ctx`, as the forward pass left it."""

    version: int
    storage: Storage
    clock: int


@dataclass
class Pass:
    """One call of a Function."""

    name: str  # of the class that defines its forward
    forward: places.Frames
    inputs: signature.Inputs
    kept: dict[str, list[Kept]] = field(default_factory=dict)  # by attribute
    clock: int = field(default_factory=tick)  # when it began


class Functions(Observer):
    def __init__(self, trace: Trace) -> None:
        super().__init__(trace)
        # Attributes that a backward writes to itself, as to a memory bank. They are meant to be shared.
        self.shared: set[tuple[str, str]] = set()
        # By the id of the context of each forward under way: its Function, and the versions of what it has saved.
        self.saving: dict[int, tuple[str, dict[int, int]]] = {}
        self.wrapped: weakref.WeakKeyDictionary[type, set[str]] = weakref.WeakKeyDictionary()  # each class's methods

    def install(self, patches: Patches) -> None:
        def declared(kind: type, **options: Any) -> None:
            super(torch.autograd.Function, kind).__init_subclass__(**options)  # pyright: ignore[reportArgumentType]
            wrap(kind)

        wrap = patches.hook(functools.partial(self._wrap, patches))
        for kind in _subclasses(torch.autograd.Function):
            self._wrap(patches, kind)
        patches.replace(torch.autograd.Function, "__init_subclass__", classmethod(declared))
        patches.wrap(torch.autograd.function.FunctionCtx, "save_for_backward", self._save)

    def _wrap(self, patches: Patches, kind: Any) -> None:
        is_split = kind.setup_context is not torch.autograd.Function.setup_context
        arounds: dict[str, Callable[..., Any]] = {"backward": self._backward}
        arounds["setup_context" if is_split else "forward"] = self._setup_context if is_split else self._forward
        for name, around in arounds.items():
            # Several Functions may inherit one method, also from a mixin that is no Function.
            owner = next(base for base in kind.__mro__ if name in vars(base))
            defined = places.definition(getattr(kind, name))
            wrapped = self.wrapped.setdefault(owner, set())
            if name not in wrapped and defined and places.is_users(defined[0][0].co_filename):
                wrapped.add(name)
                patches.wrap(owner, name, _standing_in(functools.partial(around, owner.__qualname__, defined)))

    def _is_cured(self, kind: Kind, *arguments: Any) -> bool:
        return list(arguments) in self.violations.planned(kind)

    def _forward(self, name: str, defined: places.Frames, forward: Any, ctx: Any, *arguments: Any) -> Any:
        with torch_api.unobserved():
            this = Pass(name, defined, signature.inputs_of(arguments))
            versions = _versions(arguments)
        self.saving[id(ctx)] = (name, {})
        try:
            result = forward(ctx, *arguments)
        finally:
            _, saved_versions = self.saving.pop(id(ctx))
        with torch_api.unobserved():
            if overwritten := _changed(ctx.to_save or (), saved_versions):
                intervention = (SAVED_TOO_EARLY, name, overwritten)
                facts: dict[Fact, Any] = {"positions": overwritten}
                self.violations.add(
                    SAVED_TOO_EARLY, intervention, {"defined": defined}, None, facts, MAY_WANT_THE_RESULT
                )
            for position in _changed(arguments, versions):
                self._check_dirty(name, this, ctx, arguments[position], position, result)
            self._keep(name, ctx, this)
        return result

    def _save(self, save: Any, ctx: Any, /, *tensors: Any) -> None:
        """torch takes the versions only once the forward has returned."""
        if id(ctx) in self.saving:
            name, _ = self.saving[id(ctx)]
            planned = self.violations.planned(SAVED_TOO_EARLY)
            copied = next((positions for function, positions in planned if function == name), ())
            with torch_api.unobserved():
                tensors = tuple(_copied(each) if position in copied else each for position, each in enumerate(tensors))
                self.saving[id(ctx)] = (name, _versions(tensors))
        save(ctx, *tensors)

    def _setup_context(self, name: str, defined: places.Frames, setup: Any, ctx: Any, *arguments: Any) -> None:
        setup(ctx, *arguments)
        with torch_api.unobserved():
            self._keep(name, ctx, Pass(name, defined, signature.inputs_of(arguments[0])))

    def _check_dirty(self, name: str, this: Pass, ctx: Any, tensor: torch.Tensor, position: int, result: Any) -> None:
        """Only a tensor that is returned can be marked, and a leaf never."""
        dirty = ctx.dirty_tensors or ()
        if tensor.grad_fn is None or _is_among(tensor, dirty) or not _is_among(tensor, tensors_in(result)):
            return
        writes = between(self.history.storage(tensor).writes, this.clock, tick(), most=1)
        stacks: dict[Role, places.Frames] = {"defined": this.forward, "written": writes[0].frames if writes else ()}
        self.violations.add(NOT_DIRTY, (NOT_DIRTY, name, position), stacks, facts={"positions": [position]})
        if self._is_cured(NOT_DIRTY, name, position):
            ctx.mark_dirty(*dirty, tensor)

    def _keep(self, name: str, ctx: Any, this: Pass) -> None:
        for attribute, value in list(vars(ctx).items()):
            tensors = tensors_in(value)
            if tensors and self._is_cured(KEPT_ON_CONTEXT, name, attribute):
                setattr(ctx, attribute, _copied(value))
            elif tensors:
                this.kept[attribute] = [self._as_it_is(tensor) for tensor in tensors]
        setattr(ctx, PASS, this)

    def _as_it_is(self, tensor: torch.Tensor) -> Kept:
        return Kept(torch_api.version(tensor), self.history.storage(tensor), tick())

    def _backward(self, _: str, defined: places.Frames, backward: Any, ctx: Any, *gradients: Any) -> Any:
        this: Pass | None = getattr(ctx, PASS, None)
        if this is None:
            return backward(ctx, *gradients)
        name = this.name
        overwritten = dict(self._overwritten(ctx, this))
        before = {attribute: _versions(tensors_in(getattr(ctx, attribute, None))) for attribute in this.kept}
        if self._is_cured(WRITES_GRADIENT, name):
            gradients = _copied(gradients)

        result = self._run(name, defined, backward, ctx, gradients)

        for attribute, versions in before.items():
            if _changed(tensors_in(getattr(ctx, attribute, None)), versions):
                self.shared.add((name, attribute))
        for attribute, write in overwritten.items():
            if (name, attribute) not in self.shared:
                stacks: dict[Role, places.Frames] = {"defined": this.forward, "written": write.frames}
                facts: dict[Fact, Any] = {"names": [attribute], "detail": f"it is `ctx.{attribute}`"}
                self.violations.add(KEPT_ON_CONTEXT, (KEPT_ON_CONTEXT, name, attribute), stacks, facts=facts)
        return self._checked(name, defined, result, this.inputs)

    def _overwritten(self, ctx: Any, this: Pass) -> Iterator[tuple[str, Operation]]:
        for attribute, all_kept in this.kept.items():
            for tensor, kept in zip(tensors_in(getattr(ctx, attribute, None)), all_kept):
                # A write through `.data` leaves the version alone.
                writes = between(kept.storage.writes, kept.clock, tick(), most=1)
                if writes or torch_api.version(tensor) != kept.version:
                    yield attribute, writes[0] if writes else Operation("unseen", ())

    def _run(self, name: str, defined: places.Frames, backward: Any, ctx: Any, gradients: Sequence[Any]) -> Any:
        versions = _versions(gradients)
        written = []
        try:
            result = backward(ctx, *gradients)
            written = _changed(gradients, versions)
            return result
        except RuntimeError as error:
            # The gradient of a sum is one number, expanded.
            if OVERLAP_ERROR in str(error):
                written = [position for position in versions if 0 in gradients[position].stride()]
            raise
        finally:
            if written:
                facts: dict[Fact, Any] = {"positions": written}
                self.violations.add(WRITES_GRADIENT, (WRITES_GRADIENT, name), {"defined": defined}, facts=facts)

    def _checked(self, name: str, defined: places.Frames, result: Any, inputs: signature.Inputs) -> Any:
        gradients = result if isinstance(result, tuple) else (result,)
        if signature.has_right_count(gradients, inputs) and signature.fit(gradients, inputs):
            return result

        given, returned = signature.shapes(inputs), signature.shapes(gradients)
        positions = signature.places_for(gradients, inputs)
        kind = WRONG_SHAPE if positions is None else WRONG_COUNT
        facts: dict[Fact, Any] = {
            "shapes": [given, returned],
            "positions": positions,
            "detail": f"the inputs have the shapes {given}, and the gradients {returned}",
        }
        self.violations.add(kind, (kind, name), {"defined": defined}, facts=facts)
        if not self._is_cured(kind, name):
            return result
        return signature.zeros(inputs) if positions is None else signature.padded(gradients, positions, inputs)


def _standing_in(around: Callable[..., Any]) -> Callable[..., Any]:
    def wrapper(method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        # One Function may call another's `forward` as a plain function.
        is_autograds = bool(args) and issubclass(type(args[0]), torch.autograd.function.BackwardCFunction)
        if (
            kwargs
            or not is_autograds
            or torch_api.in_transform()
            or torch_api.is_compiling()
            or id(args[0]) in _running
        ):
            return method(*args, **kwargs)
        _running.add(id(args[0]))
        try:
            return around(method, *args)
        finally:
            _running.discard(id(args[0]))

    return wrapper


_running: set[int] = set()  # the contexts whose `forward` or `backward` is under way


def _subclasses(kind: type) -> Iterator[type]:
    for subclass in kind.__subclasses__():
        yield subclass
        yield from _subclasses(subclass)


def _versions(values: Sequence[Any]) -> dict[int, int]:
    tensors = ((position, value) for position, value in enumerate(values) if issubclass(type(value), torch.Tensor))
    return {position: torch_api.version(tensor) for position, tensor in tensors}


def _changed(values: Sequence[Any], versions: dict[int, int]) -> list[int]:
    now = _versions(values)
    return [position for position, version in versions.items() if now.get(position, version) != version]


def _is_among(tensor: torch.Tensor, others: Sequence[torch.Tensor]) -> bool:
    return any(other is tensor for other in others)


def _copied(value: Any) -> Any:
    return map_tensors(torch.clone, value)


OBSERVERS = (Functions,)
