"""Words the result for a program that shows no fault, and says what the runs did not show."""

from collections.abc import Iterator

from ..probe.protocol import Tensor
from ..verification.comparing.pairs import is_finite
from ..verification.examination import Examination
from ..verification.running.runs import Run
from ..verification.verdicts import plural
from .report import Result


def without_fault(examination: Examination, is_given: bool, is_silenced: bool = False) -> Result:
    """`is_given` says that the user named the command. `is_silenced`, that it has only faults which they ignore."""
    program, plain = examination.program, examination.plain
    if not plain.succeeded:
        hint = "a larger --timeout or fewer --steps may help" if plain.code is None else "that is not an autograd fault"
        return Result(
            "failed", f"`{program}` {plain.problem}", (), ("its findings are ignored" if is_silenced else hint,)
        )
    if not plain.has_backward:
        return Result("failed" if is_given else "clean", f"`{program}` ran no backward, so it shows no fault")
    steps = f"{plural(max(plain.iterations, 1), 'step')} of `{program}` on {plain.device}"
    details = tuple(_unseen(examination))
    if trouble := next(_not_training(plain), None):
        return Result("failed", f"in {steps}, {trouble}", (), ("safegrad has no repair for that", *details))
    summary = f"no fault in {steps}" + ", but for those that are ignored" * is_silenced
    if name := next(_without_gradient(plain), None):
        summary += f", but `{name}` gets no gradient"
    return Result("clean", summary, (), details)


def cut_short(run: Run) -> Iterator[str]:
    if run.stopped:
        steps = plural(run.iterations, "step")
        yield f"the run was cut short after {steps}; a larger --steps or --seconds goes further"


def _unseen(examination: Examination) -> Iterator[str]:
    plain, aided = examination.plain, examination.aided
    yield from cut_short(plain)
    if aided and not aided.succeeded:
        yield f"silent faults were not looked for: under observation, it {aided.problem}"
    elif aided and aided.stopped and aided.iterations < plain.iterations:
        yield f"the search for silent faults was cut short after {aided.iterations} steps; --steps goes further"


def _consumed(run: Run) -> Iterator[tuple[int, Tensor]]:
    for record in run.records.values():
        for step in record["steps"]:
            yield from ((step["step"], parameter) for parameter in step["parameters"])


def _not_training(run: Run) -> Iterator[str]:
    gradients = list(_consumed(run))
    if not gradients:
        backwards = (event for record in run.records.values() for event in record["backwards"])
        gradients = [(event["iteration"], leaf) for event in backwards for leaf in event["leaves"]]
    for step, tensor in gradients:
        if tensor["grad"] and not is_finite(tensor["grad"]):
            yield f"the gradient of `{tensor['name']}` is not finite at step {step}"
    if any(_consumed(run)) and not any(tensor["grad"] for _, tensor in gradients):
        yield "the optimizer gets no gradient"


def _without_gradient(run: Run) -> Iterator[str]:
    """The parameters that require a gradient, that an optimizer holds, and that never got one."""
    trained = {parameter["name"] for _, parameter in _consumed(run) if parameter["grad"]}
    for _, parameter in _consumed(run):
        if parameter["name"] not in trained and not parameter["is_frozen"]:
            yield parameter["name"]
