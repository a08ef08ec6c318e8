"""What safegrad asks of a run (the plan) and what each process answers (its record). Both travel as JSON."""

from __future__ import annotations

import ast
from typing import Any, Literal, NamedTuple, TypedDict

from .comparing.format import ByValue, Comparing, Configuration
from .vocabulary import Aimed, Fact, Intervention, Kind, Role, SiteRole

PLAN_VARIABLE = "SAFEGRAD_PLAN"
LIVE_VARIABLE = "SAFEGRAD_LIVE"
# A detached cache is right at the step of the fault, and wrong from the next.
STEPS_PAST_FAULT = 3
DEFAULT_STEPS = 50
# A window that no run reaches.
NO_WINDOW = 2**53
EVERY_SHAPE = "*"
EVERY_FILE = "*"
SCRATCH_NAME = "$SCRATCH"  # stands for a run's own folder in what it prints and saves
STEP_FILE = "step"  # among a run's records: the step that it has reached, for a progress line
NOTES = "notes"  # the folder, in a run's scratch space, that has one for each kind of `Note`

# Whose exception a failure is.
Origin = Literal[
    "program",
    "safegrad",  # the probe's own code broke
    "memory",  # none was left in an observed run, which needs more than the program alone
    "launcher",  # it reports how a rank ended
    "peer",  # a rank lost another one
]

Certainty = Literal["proven", "open", "noted"]

# How the system confines a run: see `isolation.confinement`.
Means = Literal["monitor", "landlock", "mounts", "loopback", "seatbelt"]

# What a text about a run's isolation says: see `isolation.notes`.
Note = Literal[
    "write",  # a write to this path was refused
    "connection",  # so was a connection to this address
    "lookup",  # so was this program's question to DNS
    "program",  # this command was not started
    "end",  # at this line, after training, a refused connection ended the program
    "trained",  # this process has trained, and has now ended
    "added",  # the run has added this path to a cache
    "bound",  # a process of the run listens at this port or path
    "borrowed",  # this file is read in place, though it was opened for update: see `isolation.borrowing`
    "unwatched",  # so is this one, and a write to it may show only as an error
    "updated",  # the run has written to this borrowed file, and has to be repeated
]

# What has happened to a weight, at least once: see `probe/mapping/`.
WeightEvent = Literal[
    # These have a place, unless that ran before the probe started.
    "made",
    "made-frozen",
    "frozen",
    "used",  # on other tensors, by an operation that autograd recorded
    "cut",  # off from a loss
    "reached",  # by a backward
    "vanished",  # its gradient became zero
    "held",  # by the optimizer that was built there
    "left-out",  # of the optimizer that was built there
    "cleared",  # its gradient, before any step
    "scaled",  # GradScaler unscaled its gradient
    "stepped",
    # These have none.
    "trainable",  # it required grad
    "used-unrecorded",  # as "used", with grad mode off
    "routed",  # it was applied to rows that an index or a mask had picked
    "gradient",  # it had one
    "waiting",  # that was zero at the last step, behind a weight that was still zero
    "signal",  # it had one other than zero
    "consumed",  # an optimizer's step had such a one
    "has-rate",  # a step's learning rate was not zero
    "moved",  # after a gradient
    "interrupted",  # it had its first gradient in a step whose end was not seen
    "unmeasured",  # its values could not be read
    "written",  # by the program itself, as an average is
]

OUR_ORIGINS = ("safegrad", "memory")

# Path, line, column, end line, end column. The columns are -1 where only the line is known.
Place = tuple[str, int, int, int, int]
# The frames outside torch, innermost first.
Stack = list[Place]
# Where a frame stands, an expression for a tensor in that frame, and the calls that would detach it.
RecordedHolder = tuple[Place, str, list[str]]
# A tensor's norm, then its random projections.
Sketch = list[float]


class Nudge(TypedDict):
    """For finite differences: move an optimizer's parameters this far along a fixed direction before this step."""

    optimizer: int
    step: int
    size: float


class Jitter(NamedTuple):
    """Moves each weight a little, to measure how rounding errors grow."""

    size: float = 0.0  # relative; never less than one rounding error
    after: int = 0  # iterations


class Slope(TypedDict):
    """What the nudged step gave."""

    losses: list[float | None]  # None for a loss that is no scalar
    gradient: float  # along the direction
    is_alone: bool  # whether no other optimizer stepped after the nudge


class Start(TypedDict):
    """A saved step to go on from: see `saved_steps.replay`."""

    folder: str
    steps_before: int  # what a run adds to its own count of steps, so as to count as the real training did
    gives_inputs: bool  # whether that step's variables get the data that they had


class Plan(TypedDict):
    folder: str  # where records go
    files: list[str]  # the project's Python files
    overlay: dict[str, str]  # texts to run in place of files
    # Files that this version has in another state than the disk: where each one's contents are, or None if it lacks it.
    layered: dict[str, str | None]
    scratch: str  # where the program's writes go
    code_folder: str  # where compiled modules are kept for later runs
    writable: list[str]  # safegrad's own folders, which it may really write to
    caches: list[str]  # folders that it may really add to
    updated: list[str]  # the files to copy as soon as they are opened for update
    confinement: list[Means]
    allows_network: bool
    allows_unconfined: bool  # whether it may start any program where the system cannot confine that
    start: Start | None
    # A run is stopped once it has had both. With no seconds, it is stopped after exactly that many steps.
    steps: int
    seconds: float
    is_tentative: bool  # whether a doubt is reason enough to stop it early
    # The iteration from which every step is traced and recorded.
    # Before it, see `sampling` and `recording.iterations`.
    window: int
    may_sleep: bool
    branches_after: float | None  # seconds; a start that takes longer is left paused: see `hosts.branching`
    copied: list[str]  # the shapes of the saved tensors to copy at once: see `overwritten.copies`
    determinism: Literal["off", "strict", "warn"]  # how torch's deterministic algorithms are asked for
    device: str  # as `--device` gives it
    # The size of the gradient at each step of a reference, by `step_key`. The run stops where its own is far from that.
    expected: dict[str, float]
    forks_ranks: bool  # see `hosts.zygote`
    libraries: dict[str, list[str]]  # to import before the fork; see `hosts.libraries`
    cuda_on_cpu: bool
    is_alone: bool  # whether the program is only isolated, and nothing is recorded but how it ends
    interventions: list[Intervention]  # none: the program runs as it is, compiled and with autograd's checks on
    intended: list[str]  # errors that the program catches on purpose, and writes that it undoes, by `places.key`
    jitter: Jitter | None
    nudge: Nudge | None
    gradients: str  # the folder in which a run keeps its gradients, or from which it takes them
    disturbed: list[str]  # the readouts that are to give other values, by `readout_key`
    comparing: Comparing | None  # with it, weights are recorded by value too


class Ending(TypedDict):
    """How a run's first process ended."""

    code: int | None  # None if it was cancelled or timed out
    seconds: float
    cpu_seconds: float
    memory: int  # its peak, in bytes
    has_trunk: bool  # whether its slot now keeps a paused start
    unobserved: list[str]  # why a process that may have trained has left no record


class Tensor(TypedDict):
    name: str
    shape: list[int]
    epsilon: float
    is_frozen: bool  # whether it requires no grad
    value: Sketch | None
    grad: Sketch | None


class Step(TypedDict):
    """What an optimizer consumed, and the weights that it left."""

    step: int  # by the optimizer's own count
    iteration: int  # by the program's: see `recording.iterations`
    optimizer: int
    settings: dict[str, float]  # the learning rates and the like, where they differ from its last step's
    parameters: list[Tensor]
    state: list[Tensor]  # see `state`
    by_value: list[ByValue]  # for each parameter, if the plan is for comparing


class Backward(TypedDict):
    iteration: int
    accumulates: bool  # False for `autograd.grad`
    consumed: bool  # by an optimizer
    continues: bool  # whether it adds to the gradients that the backward before it left
    loss: float | None
    leaves: list[Tensor]


class GraphSize(TypedDict):
    """The graph nodes at one backward."""

    place: Place | None
    iteration: int
    kept: int  # those that it ran and that hold saved tensors from earlier iterations
    alive: int  # all that exist


class Readout(TypedDict):
    """A value that left torch."""

    line: str  # the text of the line that took it out
    iteration: int
    value: Sketch  # empty for most of those that were read while tracing slept
    is_outdated: bool  # in a replay: whether it comes from an operation that was redone, or that will be


class Printed(TypedDict):
    """What the program wrote to stdout or stderr, up to the end of a line."""

    text: str
    call: str  # the call path that wrote it, by `places.key`
    iteration: int


class Sample(TypedDict):
    value: Sketch
    is_written: bool  # whether the program has written to its memory in place


class Reach(TypedDict):
    """The parameters of one optimizer that lie behind a fault, and its first step that consumed their gradients."""

    optimizer: int
    step: int
    parameters: list[int]


class Compilation(TypedDict):
    """Which differentiable work the program asked to have compiled."""

    lines: dict[str, str]  # by their text, with the compiler and its settings
    eager_lines: list[str]
    weights: int  # how many the compiled lines used


class RecordedSite(TypedDict):
    """An expression, and how its value held the tensor: "tensor", or nested as in ["list", ["tensor", "other"]]."""

    place: Place
    layout: Any


class Fault(TypedDict):
    kind: Kind
    step: int
    iteration: int
    stacks: dict[Role, Stack]
    sites: dict[SiteRole, list[RecordedSite]]
    facts: dict[Fact, Any]


class Violation(Fault):
    """A fault that the snapshot shares, and that shows as a breach of its family's invariant.

    proven  only a slip explains it
    open    it is probably a slip, and the user has to say so
    noted   it is probably a decision
    """

    intervention: Aimed  # what would put it right
    certainty: Certainty
    doubt: str | None  # why it may be a decision


class RecordedDoubt(TypedDict):
    """What a run shows against the reading that it follows.

    other_reading  another reading is plausible too
    accounting     a gradient is lost, counted twice, or consumed by the wrong optimizer
    unrunnable     the probe could not follow the reading
    """

    kind: Literal["other_reading", "accounting", "unrunnable"]
    reason: str
    other_reading: str | None  # the reading that may hold instead
    constant: Aimed | None  # the value in question, as the intervention that makes it a constant


class Failure(TypedDict):
    kind: Kind
    origin: Origin
    message: str
    stack: Stack
    step: int
    iteration: int
    in_compiler: bool


class Mention(TypedDict):
    what: str  # the operation, where the event alone does not tell
    stack: Stack


class Sizes(TypedDict):
    """The norms of one weight at one step."""

    step: int
    gradient: float
    update: float
    weight: float


class RecordedWeight(TypedDict):
    name: str
    shape: list[int]
    dtype: str
    events: dict[WeightEvent, Mention]
    sizes: list[Sizes]  # at the steps at which it had a gradient
    not_finite_at: int  # the first step at which it or its gradient was not finite, or 0


class RecordedTerm(TypedDict):
    """A summand of a loss."""

    name: str  # of its variable, if it has one
    stack: Stack
    weights: list[str]  # those that its graph leads to


class Chart(TypedDict):
    """What one process, or one stint of real training, has seen of the weights."""

    weights: list[RecordedWeight]
    terms: list[RecordedTerm]
    backwards: int
    unscalings: int  # by GradScaler
    steps: list[int]
    hides_operations: bool  # whether compiled code ran, whose operations are not seen
    not_finite: Mention | None  # the operation to blame, with a sentence about it


class Record(TypedDict):
    process: str
    torch: str
    devices: list[str]
    stopped: bool
    parted: bool  # whether it was stopped for a gradient that the plan did not expect
    is_sampled: bool  # whether it lacks some steps before the window
    iterations: int
    compiled: bool
    dynamo_graphs: int
    suppresses_errors: bool  # whether Dynamo was told to fall back to eager code
    failure: Failure | None  # the exception that ended it, or that of its first red test
    failures: list[Failure]  # that one, and those of its other red tests
    caught: dict[str, Failure]  # autograd's errors in a backward, which the program may have caught
    steps: list[Step]
    backwards: list[Backward]
    state: list[Tensor]  # when the program ended
    state_names: list[str]  # all that it had at any time
    opened: list[str]  # of the plan's layered files
    unobserved: list[str]  # why a part of its training could not be followed
    slope: Slope | None
    replayed: bool  # whether the state of the plan's saved step was put in
    configuration: Configuration | None  # if the plan is for comparing
    # The rest is filled in by observed runs only.
    slept: bool
    overslept: bool
    uncopied: list[str]  # the shapes of saved tensors that changed before they had a copy
    coarsest: float  # the largest rounding error of the half-precision or TF32 arithmetic that it used
    faults: list[Fault]
    violations: list[Violation]
    segments: int  # the calls of `checkpoint`
    doubts: list[RecordedDoubt]
    suggested: dict[str, list[Aimed]]  # the other readings that its faults have, each with its interventions
    effective: list[Aimed]  # of the planned ones, those that have found something to change
    reaches: list[Reach]
    unused: list[str]  # backward calls whose gradients no step ever consumed
    undone: list[str]  # writes to saved tensors that the program took back after the backward
    trains_on_evaluation: bool  # whether a backward ran through values from before a return to training mode
    shields_writes: bool  # whether a saved tensor was overwritten of which the program's own hook keeps a copy
    graphs: list[GraphSize]
    readouts: list[Readout]
    printed: list[Printed]
    samples: dict[str, Sample]
    compilation: Compilation
    dormant: dict[str, int | None]  # terms that were multiplied by zero, and the iteration at which that ended
    reads_gradients: bool  # whether the program's own code reads a `.grad`, or calls `autograd.grad`
    stops: int  # the calls of `detach` and the like that cut a loss off from weights
    exits: dict[str, int]  # the calls of `.item()` and the like on values that depend on weights, by line
    ran: list[Place]  # statements and conditional parts; line 0 marks a module that ran uninstrumented
    constructing: list[Place]  # those of them that ran only inside a constructor
    differentiated: dict[str, list[int]]  # the lines whose operations a backward ran through
    libraries: dict[str, list[str]]  # see `hosts.libraries`
    packages: dict[str, str]  # for files outside the project that a fault names: their package and its version
    chart: Chart | None  # under the intervention "map"


class LiveSettings(TypedDict):
    """What `safegrad run` tells each process of the command."""

    root: str  # the project's folder
    command: list[str]
    stop: bool
    trace: bool
    save_to: str | None  # the folder for saved steps
    process: int  # the id of the command's own
    token: str  # tells this command from any other
    python: str  # safegrad's own interpreter
    python_path: str  # as the user had it


class PostMortem(TypedDict):
    """What the graph of a failed backward shows, with no trace. A value is old if it predates the previous backward."""

    old: list[RecordedHolder]  # they hold an old value that the loss was computed from
    renewed: list[RecordedHolder]  # they hold the successor of one
    overwritten: list[RecordedHolder]  # they share memory with the saved tensor that torch complains of
    classes: dict[str, list[str]]  # for each old one, those of the objects on the way to it
    spent: Stack  # the previous backward
    stepped: Stack  # the last step of the optimizer that has that tensor, if one has


class Saved(TypedDict):
    """What became of the attempt to save a step."""

    step: int
    path: str  # of this rank's file, or empty
    size: int
    problem: str  # why there is none


class Shown(TypedDict):
    """What `cli.reporter` answers."""

    found: list[str]  # each a rule and its place
    is_certain: bool  # whether any is more than possible


class Incident(TypedDict):
    """A crash or a silent fault in real training."""

    faults: list[Fault]  # none for a crash in a step that was not traced
    failure: Failure | None
    is_compiled: bool
    compiled_stack: Stack  # the frames inside compiled code that the failure passed through
    post_mortem: PostMortem | None
    saved: Saved | None


def live_plan(maps: bool = False) -> Plan:
    """For a session that watches real training, and has no end of its own."""
    return Plan(
        folder="",
        files=[],
        overlay={},
        layered={},
        scratch="",
        code_folder="",
        writable=[],
        caches=[],
        updated=[],
        confinement=[],
        allows_network=False,
        allows_unconfined=False,
        start=None,
        steps=NO_WINDOW,
        seconds=0.0,
        is_tentative=False,
        window=0,
        may_sleep=False,
        branches_after=None,
        copied=[],
        determinism="off",
        device="auto",
        expected={},
        forks_ranks=False,
        libraries={},
        cuda_on_cpu=False,
        is_alone=False,
        interventions=["live", "map"] if maps else ["live"],
        intended=[],
        jitter=None,
        nudge=None,
        gradients="",
        disturbed=[],
        comparing=None,
    )


def steps_before(plan: Plan) -> int:
    return plan["start"]["steps_before"] if plan["start"] else 0


def confines_files(means: list[Means]) -> bool:
    return any(each in means for each in ("monitor", "landlock", "mounts", "seatbelt"))


def confines_network(means: list[Means]) -> bool:
    return any(each in means for each in ("monitor", "loopback", "seatbelt"))


def conditional_parts(node: ast.AST) -> list[ast.expr]:
    """The parts of an expression that may not run though it does. `Record.ran` names those that did."""
    if isinstance(node, ast.IfExp):
        return [node.body, node.orelse]
    if isinstance(node, ast.BoolOp):
        return node.values[1:]
    if isinstance(node, ast.Lambda):
        return [node.body]
    if isinstance(node, (ast.ListComp, ast.SetComp, ast.GeneratorExp)):
        return [node.elt]
    if isinstance(node, ast.DictComp):
        return [node.key, node.value]
    return list(node.ifs) if isinstance(node, ast.comprehension) else []


def readout_key(line: str, count: int) -> str:
    """`count` is how many values the line has read before."""
    return f"{count} {line}"


def step_key(step: Step) -> str:
    return f"{step['optimizer']} {step['step']}"


def gradient_size(step: Step) -> float:
    return sum(parameter["grad"][0] for parameter in step["parameters"] if parameter["grad"])


def blank_record() -> Record:
    return Record(
        process="main",
        torch="",
        devices=[],
        stopped=False,
        parted=False,
        is_sampled=False,
        iterations=0,
        compiled=False,
        dynamo_graphs=0,
        suppresses_errors=False,
        failure=None,
        failures=[],
        caught={},
        steps=[],
        backwards=[],
        state=[],
        state_names=[],
        opened=[],
        unobserved=[],
        slope=None,
        replayed=False,
        configuration=None,
        slept=False,
        overslept=False,
        uncopied=[],
        coarsest=0.0,
        faults=[],
        violations=[],
        segments=0,
        doubts=[],
        suggested={},
        effective=[],
        reaches=[],
        unused=[],
        undone=[],
        trains_on_evaluation=False,
        shields_writes=False,
        graphs=[],
        readouts=[],
        printed=[],
        samples={},
        compilation=Compilation(lines={}, eager_lines=[], weights=0),
        dormant={},
        reads_gradients=False,
        stops=0,
        exits={},
        ran=[],
        constructing=[],
        differentiated={},
        libraries={},
        packages={},
        chart=None,
    )
