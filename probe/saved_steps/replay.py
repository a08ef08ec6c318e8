"""Makes one of safegrad's runs go on from a saved step.

The program starts afresh, and takes two steps of its own. Those build what is made lazily, such as an optimizer's
state, and bring it to the very place at which real training was when the saved state was noted:

    after its step 1    the random state from two steps before the failure, and the batches from then on
    after its step 2    the weights, the optimizers, the variables, and the random state from one step before
    its step 3          is the one that failed

So a batch that was fetched or drawn one step in advance is the right one too.
"""

from __future__ import annotations

import ast
import contextlib
from collections import deque
from collections.abc import Iterator
from types import FrameType
from typing import Any

import torch

from .. import places, torch_api
from ..patches import Patches
from ..protocol import Start
from ..recording.recorder import Recorder, is_rank
from ..recording.state import parameters_of
from ..tracing.slots import Slot
from . import format, inventory, randomness
from .batches import LoaderNames
from .format import LEAD_IN, Header, SavedOptimizer, Tree
from .inventory import Entry
from .recorder import shapes_of
from .resuming import Resuming, Rewriting
from .values import Decoder, is_array, is_tensor, leaves_of

NOT_REACHED = "it took steps, and the saved state was not put in"


class Replay:
    def __init__(self, start: Start, recorder: Recorder) -> None:
        self.files = format.files_in(start["folder"])
        self.gives_inputs = start["gives_inputs"]
        self.recorder = recorder
        self.record = recorder.record
        self.header = self._read_header()
        self.rewriting = Rewriting(self.header, self.gives_inputs)
        self.resuming = Resuming(self._saved_input)
        self.names = LoaderNames()
        self.optimizers: list[Any] = []  # in the order of their first steps
        self.steps = 0  # of the optimizer that sets the pace
        self.batches: dict[str, deque[Tree]] = {}  # that are yet to be given

    def install(self, patches: Patches) -> None:
        """Before the recorder's hooks, which then take the saved weights for the result of a step."""
        exempt = torch_api.watch_steps(patches, lambda *_: None, self._after_step)
        exempt()
        patches.wrap(torch_api.LOADER_ITERATOR, "__next__", torch_api.uncompiled(self._fetch))
        self.resuming.install(patches)

    def finish(self) -> None:
        if self.optimizers and not self.record["replayed"]:
            self.record["unobserved"].append(NOT_REACHED)

    @property
    def _rank(self) -> int:
        return torch.distributed.get_rank() if is_rank() else min(self.files)

    @property
    def _path(self) -> str:
        """A rank that did not fail has saved nothing, and takes another's weights."""
        return self.files.get(self._rank, self.files[min(self.files)])

    def _read_header(self) -> Header:
        with open(self._path, "rb") as stream:
            return format.read_header(stream)

    @contextlib.contextmanager
    def _reading(self) -> Iterator[Decoder]:
        with open(self._path, "rb") as stream, torch_api.aside(), torch.no_grad():
            # Past the version and the header.
            stream.readline()
            stream.readline()
            yield Decoder(stream)

    def _after_step(self, optimizer: Any, args: Any, kwargs: Any) -> None:
        if self.steps > LEAD_IN:
            return
        with torch_api.aside():
            if all(optimizer is not known for known in self.optimizers):
                self.optimizers.append(optimizer)
            is_pacer = self._paired().get(self.header["pacer"]) is optimizer
            if not is_pacer or torch_api.skips_step(optimizer) or torch_api.step_depth() > 1:
                return
        self.steps += 1
        if self.steps == 1:
            self._begin()
        elif self.steps == LEAD_IN:
            self._put_state_in()
        else:
            self.batches = {}
            self.recorder.batch_size = 0

    def _paired(self) -> dict[int, Any]:
        """The program's optimizer for each saved one, by index. A patch may have added weights at its end."""
        pairs: dict[int, Any] = {}
        for optimizer in self.optimizers:
            shapes = shapes_of(optimizer)
            for index, saved in enumerate(self.header["optimizers"]):
                fits = saved["name"] == type(optimizer).__name__ and saved["shapes"] == shapes[: len(saved["shapes"])]
                if fits and index not in pairs:
                    pairs[index] = optimizer
                    break
        return pairs

    def _begin(self) -> None:
        # By now the process knows its rank.
        self.header = self._read_header()
        if self._rank in self.files:
            self.batches = {name: deque(batches) for name, batches in self.header["batches"].items()}
            with self._reading() as decoder:
                randomness.restore(decoder.decode(self.header["randomness"][0]))

    def _put_state_in(self) -> None:
        with self._reading() as decoder:
            for index, optimizer in self._paired().items():
                _restore_optimizer(decoder, optimizer, self.header["optimizers"][index])
            for entry in list(inventory.entries(list(places.user_frames()))):
                if entry.is_number and entry.name in self.header["numbers"]:
                    _assign(entry, self.header["numbers"][entry.name])
                elif not entry.is_number and entry.name in self.header["tensors"]:
                    _restore_data(decoder, entry, self.header["tensors"][entry.name])
            self.recorder.jittering.note_restored()
            self.resuming.note_numbers(self.header["numbers"])
            if self._rank in self.files:
                randomness.restore(decoder.decode(self.header["randomness"][1]))
        self.recorder.batch_size = self.header["batch_size"]
        self.record["replayed"] = True

    def _fetch(self, fetch: Any, iterator: Any) -> Any:
        batch = fetch(iterator)
        waiting = self.batches.get(self.names.of(iterator))
        saved = waiting.popleft() if waiting else None
        if saved is not None:
            with self._reading() as decoder:
                batch, random_state = decoder.decode(saved, (batch, None))
                torch.default_generator.set_state(random_state)
        return batch

    def _saved_input(self, name: str, value: Any) -> Any:
        is_due = self.gives_inputs and self.steps == LEAD_IN and self._rank in self.files
        if not is_due or name not in self.header["inputs"]:
            return value
        with self._reading() as decoder:
            if any(is_tensor(leaf) and leaf.grad_fn is not None for leaf in leaves_of(value) or ()):
                return value
            return decoder.decode(self.header["inputs"][name], value)


def _restore_optimizer(decoder: Decoder, optimizer: Any, saved: SavedOptimizer) -> None:
    for weight, values, state in zip(parameters_of(optimizer), saved["weights"], saved["state"]):
        decoder.write_into(weight, values)
        # A weight that has had no gradient yet has no state, and starts one afresh.
        if state is not None and optimizer.state.get(weight):
            optimizer.state[weight] = decoder.decode(state, optimizer.state[weight])
    for group, settings in zip(optimizer.param_groups, saved["groups"]):
        group.update(decoder.decode(settings, group))


def _restore_data(decoder: Decoder, entry: Entry, tree: Tree) -> None:
    """The step that failed may have left NaN in a running statistic or a total."""
    value = entry.value
    if is_array(value):
        saved = decoder.decode(tree, value)
        if is_array(saved) and saved.shape == value.shape and value.flags.writeable:
            value[...] = saved
    elif entry.is_registered or value.numel() == 1 or torch_api.is_wrapper(value):
        decoder.write_into(value, tree, only_if_finite=True)
    elif value.grad_fn is None and torch_api.is_plain(value) and not value.is_inference():
        saved = decoder.decode(tree, value)
        # Its memory may be a file's. A tensor that is right already keeps it, and so keeps its views.
        if is_tensor(saved) and saved.dtype == value.dtype and not torch.equal(saved, value):
            value.data = saved


def _assign(entry: Entry, number: Any) -> None:
    owner, suffix = entry.owner, entry.suffix
    if type(owner) is FrameType:
        Slot(owner, suffix, entry.value).assign(number)
    elif suffix.startswith("."):
        vars(owner)[suffix[1:]] = number
    elif issubclass(type(owner), (list, dict)):
        owner[ast.literal_eval(suffix[1:-1])] = number
