"""Lines up what two runs trained: each gradient, weight and buffer of one with its counterpart in the other."""

from collections.abc import Iterator

from ...probe.protocol import Record
from ..running.runs import Run
from .backwards import loss_pairs, unconsumed_entries
from .by_value import in_one_layout
from .pairs import Divergence, Entry, Process, Scope, in_process
from .readouts import readout_entries
from .states import state_entries
from .steps import paired_optimizers, step_entries


def entries(expected: Run, found: Run, scope: Scope) -> Iterator[Entry]:
    expected_records = _training_records(expected)
    found_records = _training_records(found)
    for name, record in expected_records.items():
        if name in found_records:
            process = Process(name, *in_one_layout(record, found_records[name]))
            yield from _entries_of(process, scope)
        else:
            yield Divergence(f"no gradient is computed{in_process(name)}")
    if found_records.keys() - expected_records.keys():
        yield Divergence("more processes compute gradients than expected")


def _training_records(run: Run) -> dict[str, Record]:
    return {name: record for name, record in run.records.items() if _trains(record)}


def _trains(record: Record) -> bool:
    return bool(record["backwards"] or record["steps"])


def _entries_of(process: Process, scope: Scope) -> Iterator[Entry]:
    optimizers = paired_optimizers(process, scope)
    for steps in optimizers:
        yield from step_entries(process, steps, scope)

    if scope.gradients:
        yield from unconsumed_entries(process, accumulates=True)
        # Compiled code takes its `autograd.grad` calls out of sight.
        if not (process.expected["compiled"] and process.expected["steps"]):
            yield from unconsumed_entries(process, accumulates=False)
    if scope.losses:
        yield from loss_pairs(process)

    # DistributedDataParallel overwrites the buffers of the other ranks.
    if scope.state and process.name in ("main", "rank 0"):
        yield from state_entries(process, optimizers, scope)
    if scope.readouts:
        yield from readout_entries(process, scope)
