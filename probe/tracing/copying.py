"""The `copy` reading of a write in place: it makes a new tensor, which the tensor's other names do not see.

    masked = frames
    masked[::2] = 0     # `masked` becomes a copy, and `frames` stays as it was

The new tensor goes by the name through which the write was made. That is the operation's result where the program
uses it, as in `x += y`. Where a call is made only for its effect, as `mask(masked)` is, it is the caller's name too.

torch does not see a write by numpy. Its `copy` reading is that no array shares its memory with a tensor.
"""

from __future__ import annotations

import ast
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch

from .. import places, torch_api
from ..log.history import map_tensors, node_of, tensors_in
from ..observer import BackwardCall, Call, Intervener, Trace
from ..patches import Patches
from ..protocol import Place
from ..torch_facts import SELF_UPDATING
from ..vocabulary import COPY, IN_NUMPY
from .fault_log import place_of_write
from .slots import Slot, is_around, slots_in, statement_at

# What one place may copy between two backward passes. A loop that fills a large buffer would else need its square.
MOST_ELEMENTS = 2**24
FEWEST_COPIES = 8
MOST_UNREAD = 64
FROM_ARRAYS = ("from_numpy", "as_tensor", "asarray")  # each keeps an array's memory


class Copying(Intervener):
    names = (COPY,)

    def __init__(self, trace: Trace) -> None:
        super().__init__(trace)
        self.places = {place for [place] in self.planned(COPY)}
        self.copies: Counter[str] = Counter()  # by place, since the last backward
        # By address: each new tensor that nothing has read yet, with the places whose writes it holds.
        self.unread: dict[int, tuple[torch.Tensor, set[str]]] = {}

    def on_call(self, call: Call) -> None:
        targets = call.targets()
        if not targets or _is_bookkeeping(call):
            return
        place = place_of_write(call.operation.frames)
        if place in self.places and torch_api.in_transform():
            self._write_to_a_clone(call, targets[0], place)
        elif place in self.places and _can_copy(targets[0]):
            self._write_to_a_copy(call, targets[0], place)

    def on_operation(self, call: Call) -> None:
        """A write that nothing reads would be lost, and so cannot have been meant for a copy."""
        if call.operation.is_view:
            return
        written = {torch_api.address(tensor) for tensor in call.written}
        heirs = [self.unread[address][1] for address in written if address in self.unread]
        for address in {torch_api.address(tensor) for tensor in call.inputs} - written:
            if heirs and address in self.unread:
                heirs[0].update(self.unread[address][1])
            else:
                self._note_read(address)

    def before_backward(self, backward: BackwardCall) -> None:
        self.copies.clear()
        for root in tensors_in(backward.roots):
            self._note_read(torch_api.address(root))

    def _note_read(self, address: int) -> None:
        _, writes = self.unread.pop(address, (None, ()))
        for place in writes:
            self.faults.note_effect(COPY, place)

    def _write_to_a_copy(self, call: Call, target: torch.Tensor, place: str) -> None:
        self.keep_awake()
        names = _names_of_the_write(call, lambda tensor: torch_api.address(tensor) == torch_api.address(target))
        root = torch_api.base_of(names[-1].value) if names else target
        self.copies[place] += 1
        is_too_much = self.copies[place] > max(FEWEST_COPIES, MOST_ELEMENTS / max(root.numel(), 1))
        if is_too_much or any(map(_is_registered, names)):
            return

        try:
            # `enable_grad` would be taken for the start of a checkpoint's recomputation.
            with torch.set_grad_enabled(True):
                copy, in_copy = _copied(root)
                for name in names:
                    name.assign(in_copy(name.value))
                new_target = in_copy(target)
        except (RuntimeError, TypeError, AttributeError) as error:
            at = places.describe(call.operation.frames)
            self.faults.give_up(f"safegrad cannot give the write at {at} a copy: {error}")
            return
        _substitute(call, target, new_target)
        self._await_read(target, copy, place)

    def _write_to_a_clone(self, call: Call, target: torch.Tensor, place: str) -> None:
        """Inside `vmap` or `jvp` a tensor shows no memory, so only the names of this very tensor can be found."""
        self.keep_awake()
        names = _names_of_the_write(call, lambda tensor: tensor is target)
        # `m[0].add_(v)` writes to a view without a name, and its clone would be lost.
        if not names and _names_of_the_write(call, lambda _: True):
            at = places.describe(call.operation.frames)
            self.faults.give_up(f"safegrad cannot give the write at {at} a copy inside a transform")
            return
        clone = target.clone()
        for name in names:
            name.assign(clone)
        _substitute(call, target, clone)
        self.faults.note_effect(COPY, place)

    def _await_read(self, target: torch.Tensor, copy: torch.Tensor, place: str) -> None:
        self.history.renew(torch_api.address(copy))
        _, earlier = self.unread.pop(torch_api.address(target), (None, set()))
        self.unread[torch_api.address(copy)] = (copy.detach(), {*earlier, place})
        if len(self.unread) > MOST_UNREAD:
            del self.unread[next(iter(self.unread))]


class ApartFromNumpy(Intervener):
    names = (COPY,)

    @classmethod
    def takes_part(cls, trace: Trace) -> bool:
        return [IN_NUMPY] in trace.violations.planned(COPY)

    def install(self, patches: Patches) -> None:
        for name in FROM_ARRAYS:
            patches.wrap(torch, name, self._from_array)
        patches.wrap(torch.Tensor, "numpy", self._to_array)

    def _from_array(self, convert: Any, array: Any, /, *args: Any, **kwargs: Any) -> Any:
        if type(array).__module__ == "numpy":
            array = self._copy_of(array)
        return convert(array, *args, **kwargs)

    def _to_array(self, convert: Any, /, *args: Any, **kwargs: Any) -> Any:
        return self._copy_of(convert(*args, **kwargs))

    def _copy_of(self, array: Any) -> Any:
        self.faults.note_effect(COPY, IN_NUMPY)
        return array.copy(order="K")


def _substitute(call: Call, old: torch.Tensor, new: torch.Tensor) -> None:
    call.set_arguments(*map_tensors(lambda tensor: new if tensor is old else tensor, (call.args, call.kwargs)))


def _names_of_the_write(call: Call, is_written: Callable[[torch.Tensor], bool]) -> list[Slot]:
    """In each running statement that is there only for its effect, the first name for this memory."""
    names = []
    for depth, (frame, place) in enumerate(zip(places.user_frames(), places.resolve(call.operation.frames))):
        statement = statement_at(frame.f_code.co_filename, place)
        assigns_items = depth == 0 and call.operation.name == "__setitem__"
        if statement is None or not (assigns_items or _drops_the_result(statement, place)):
            if depth:
                break
            continue
        tensors = (slot for slot in slots_in(frame, statement) if issubclass(type(slot.value), torch.Tensor))
        names += [slot for slot in tensors if is_written(slot.value)][:1]
    return names


def _drops_the_result(statement: ast.stmt, running: Place) -> bool:
    """True of `mask(x)` and of both calls in `x.mul_(2).add_(1)`. In `maps.append(norm(x))`, that of `norm` is used."""
    if not isinstance(statement, ast.Expr):
        return False
    _, line, column, *_ = running
    calls = [node for node in ast.walk(statement) if isinstance(node, ast.Call)]
    return not any(is_around(argument, line, column) for call in calls for argument in (*call.args, *call.keywords))


def _can_copy(target: torch.Tensor) -> bool:
    return bool(torch_api.address(target)) and torch_api.is_plain(target)


def _is_bookkeeping(call: Call) -> bool:
    """BatchNorm's writes to its own buffers share their place with the other layers of a `Sequential`."""
    [target, *_] = call.targets()
    return call.operation.name in SELF_UPDATING or (target.dim() == 0 and not target.is_floating_point())


def _is_registered(slot: Slot) -> bool:
    """A module's parameter cannot be replaced by what is computed from it."""
    return issubclass(type(slot.owner), torch.nn.Module) and issubclass(type(slot.value), torch.nn.Parameter)


def _copied(root: torch.Tensor) -> tuple[torch.Tensor, Callable[[Any], torch.Tensor]]:
    """A copy with the same strides, and a function from each view of the original to the same view of the copy."""
    overlaps = any(stride == 0 and size > 1 for stride, size in zip(root.stride(), root.shape))
    copy = root.clone() if overlaps else root.new_empty_strided(root.shape, root.stride()).copy_(root)
    without_graph = copy.data

    def in_copy(tensor: torch.Tensor) -> torch.Tensor:
        if tensor is root:
            return copy
        # What `.data`, `detach` or a slice under `no_grad` gives shares the memory, and not the graph.
        shares_the_graph = torch_api.base_of(tensor) is root and (node_of(tensor) is None) != root.requires_grad
        whole = copy if shares_the_graph else without_graph
        return whole.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset() - root.storage_offset())

    return copy, in_copy
