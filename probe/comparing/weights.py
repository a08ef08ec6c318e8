"""Sketches weights in a way that does not depend on where each element lies.

Each element falls into a bucket by a hash of the value that it starts with. So the sketches of `q`, `k` and `v` add up
to that of `qkv`, as those of shards do to that of the whole, and a transposed weight has the same sketch:

    qkv.weight.data = torch.cat([q.weight, k.weight, v.weight])

Elements that start equal share a bucket, so of a bias that starts at zero this shows only the sum.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from .. import torch_api
from ..log.graph import Graph
from ..mapping.naming import named_modules, named_weights, running_variables
from ..patches import Patches
from ..recording.sketch import flattened, hashes
from .format import ByValue, Configuration, FirstSight, Sketch

if TYPE_CHECKING:
    from ..recording.recorder import Recorder

BUCKETS = 256
CHUNK = 1 << 18
EARLY_BACKWARDS = 2  # whose graphs are searched for half precision


class Sorting(NamedTuple):
    """The bucket of each element of a weight."""

    buckets: torch.Tensor
    checksum: int
    version: int


class WeightsByValue:
    def __init__(self, recorder: Recorder) -> None:
        self.recorder = recorder
        self.found = Configuration(
            weights=[],
            modules={},
            coarsest=0.0,
            has_loaded=False,
            steps_before=0,
            skipped=[],
            removed={},
            dataflow=None,
        )
        recorder.record["configuration"] = self.found
        self.numbers: torch_api.ByIdentity[int] = torch_api.ByIdentity()
        self.sortings: torch_api.ByIdentity[Sorting] = torch_api.ByIdentity()
        self.names: torch_api.ByIdentity[str] = torch_api.ByIdentity()
        self.gradients: torch_api.ByIdentity[Sketch | None] = torch_api.ByIdentity()  # of the step under way
        self.backwards = 0

    def install(self, patches: Patches) -> None:
        torch_api.call_after(patches, torch.nn.Module, "load_state_dict", self._note_loading)
        patches.wrap(torch_api.GRAD_SCALER, "step", self._step_scaled)

    def _step_scaled(self, step: Any, /, *args: Any, **kwargs: Any) -> Any:
        if torch_api.is_compiling():
            return step(*args, **kwargs)
        before = sum(self.recorder.step_counts)
        result = step(*args, **kwargs)
        if sum(self.recorder.step_counts) == before:
            self.found["skipped"].append(self.recorder.iteration)
        return result

    def _note_loading(self, _: torch.nn.Module) -> None:
        self.found["has_loaded"] |= not self.found["weights"]

    def note_graph(self, graph: Graph) -> None:
        self.backwards += 1
        if self.backwards <= EARLY_BACKWARDS:
            dtypes = {dtype for node in graph.nodes for dtype in torch_api.dtypes_in(node)}
            dtypes.update(leaf.dtype for leaf in graph.leaves)
            devices = [leaf.device.type for leaf in graph.leaves]
            self.found["coarsest"] = max(self.found["coarsest"], torch_api.coarsest_of(dtypes, devices))

    def name(self, weight: torch.Tensor) -> str:
        if weight not in self.names:
            for name, each in named_weights(running_variables(), self.recorder.state.modules().values()):
                self.names[each] = self.names.get(each) or name
            self.names[weight] = self.names.get(weight) or self.recorder.name(weight)
        return self.names[weight]

    def sort(self, weight: torch.Tensor) -> None:
        """Called before a jitter too, which would change every hash."""
        known = self.sortings.get(weight)
        if weight in self.numbers or (known and known.version == torch_api.version(weight)):
            return
        buckets, checksum = [], 0
        for chunk in _elements(weight).split(CHUNK):
            hashed = hashes(chunk)
            buckets.append((hashed & (BUCKETS - 1)).to(torch.uint8))
            checksum += int(hashed.sum())
        self.sortings[weight] = Sorting(torch.cat(buckets), checksum % 2**64, torch_api.version(weight))

    def before_step(self, optimizer: Any, weights: list[torch.Tensor]) -> None:
        if not self.found["weights"]:
            self.found["steps_before"] = _steps_before(optimizer, self.recorder.state.schedulers)
            self._name_modules()
        for weight in weights:
            if weight not in self.numbers:
                self._meet(weight)

    def _name_modules(self) -> None:
        labels = self.recorder.state.labels
        for name, module in named_modules(running_variables(), labels.keys()):
            if module in labels and (torch_api.own_buffers(module) or torch_api.own_parameters(module)):
                self.found["modules"].setdefault(labels[module], name)

    def _meet(self, weight: torch.Tensor) -> None:
        self.sort(weight)
        self.numbers[weight] = len(self.found["weights"])
        elements = _elements(weight)
        described = self.recorder.sketches.describe("", weight, None)
        sight = FirstSight(
            name=self.name(weight),
            shape=described["shape"],
            count=elements.numel(),
            is_constant=bool((elements == elements[:1]).all()),
            checksum=self.sortings[weight].checksum,
            value=described["value"] if described["value"] is not None else [],
            unordered=self._unordered(weight, weight),
        )
        self.found["weights"].append(sight)

    def note_gradient(self, weight: torch.Tensor, gradient: torch.Tensor | None) -> None:
        self.gradients[weight] = None if gradient is None else self._unordered(weight, gradient)

    def after_step(self, optimizer: Any) -> list[ByValue]:
        return [
            ByValue(
                number=self.numbers[weight],
                group=index,
                value=self._unordered(weight, weight),
                grad=self.gradients.get(weight),
            )
            for index, group in enumerate(optimizer.param_groups)
            for weight in group["params"]
        ]

    def _unordered(self, weight: torch.Tensor, tensor: torch.Tensor) -> Sketch:
        """`tensor` is the weight or its gradient. Only the projections of the result mean anything."""
        buckets = self.sortings[weight].buckets
        if not torch_api.has_values(tensor):
            return []
        with torch_api.aside():
            values, positions = flattened(tensor)
            if positions is not None:
                buckets = buckets.to(positions.device)[positions]
            if len(values) != len(buckets):
                # The program has given the weight another shape.
                return []
            # Apple's GPUs have no float64.
            sums = values.new_zeros(BUCKETS, dtype=torch.float32 if values.is_mps else torch.float64)
            for chunk, its_buckets in zip(values.split(CHUNK), buckets.split(CHUNK)):
                sums.index_add_(0, its_buckets.to(sums.device, torch.int64), chunk.to(sums.dtype))
            # With a random sign for each element, a common offset does not pile up.
            positive, negative = sums.chunk(2)
            return self.recorder.sketches.of(positive - negative)


def _elements(weight: torch.Tensor) -> torch.Tensor:
    if not torch_api.has_values(weight):
        return torch.empty(0, device="cpu")
    return flattened(weight.detach().to_dense() if torch_api.is_sparse(weight) else weight)[0]


def _steps_before(optimizer: Any, schedulers: Any) -> int:
    """A run that resumes has usually restored one of these counts."""
    counts = [state.get("step") for state in optimizer.state.values() if isinstance(state, dict)][:1]
    counts += [getattr(scheduler, "last_epoch", None) for scheduler in schedulers]
    numbers = [count.max() if isinstance(count, torch.Tensor) else count for count in counts if count is not None]
    return max(map(int, numbers), default=0)
