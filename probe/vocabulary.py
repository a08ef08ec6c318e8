"""The names that plans and records may use. A new family of faults adds its own here."""

from __future__ import annotations

import json
from typing import TYPE_CHECKING, Any, Literal, Union, final

if TYPE_CHECKING:

    @final
    class Kind:
        """A kind of fault or failure. Each family declares its own.

        It is a plain string when the code runs. To a type checker it is not, so a bare or misspelt name is an error.
        """

        def __init__(self, name: str) -> None: ...

    @final
    class Aimed:
        """An intervention at one place or on one object, as `aimed` writes it. It is a plain string too."""

        def __init__(self, text: str) -> None: ...

        def __lt__(self, other: Any) -> bool: ...

        def __gt__(self, other: Any) -> bool: ...

else:
    Kind = Aimed = str

# Two failures that belong to no family.
NO_CUDA = Kind("no-cuda")
OTHER = Kind("other")
# Errors of torch's that a fault of another family can cause too. Each has its rule in one family.
OVERWRITTEN = Kind("overwritten")
SPENT = Kind("spent")
EXPANDED = Kind("expanded")
FUNCTION_VIEW = Kind("function-view")
NO_GRAPH = Kind("no-graph")
EARLY_STEP = Kind("early-step")
# What the glance at every step of real training reports, with no observer.
NOT_FINITE = Kind("not-finite")
DIVERGED = Kind("diverged")

# The reading that every write in place has, and its intervention: see `tracing.copying`.
COPY = "copy"
IN_NUMPY = "numpy"  # in place of a write's place, for one that torch does not see
# The reading in which a stale value has no gradient at all, and its intervention.
CONSTANT = "constant"
# The reading in which other statements move than those that an intervention can move. No run follows it.
MOVED = "moved"
# The intervention that lets the gradient through a `detach` or its like: see `tracing.cutoffs`.
LIFT = "lift"
CONNECT = "connect"  # the reading that it follows
MOST_NAMES = 3  # of weights, in one message

# What happened at a stack.
Role = Literal[
    "made",  # the operation that made the tensor
    "saved",  # the one that saved it for backward
    "written",  # the one that wrote to it
    "used",  # the one that used it
    "added",  # the one that added it to a total
    "read",  # the backward that fails
    "spent",  # an earlier backward
    "stepped",  # a step in between
    "switched",  # the call that left grad mode off, or eval mode on
    "evaluated",  # a forward pass in eval mode that no backward ran through
    "module",  # where the module that wrote was built
    "compiled",  # where compilation was asked for
    "backward",  # a backward inside compiled code
    "step",  # a step inside it
    "jvp",  # a `jvp` inside it
    "built",  # where the optimizer was built
    "assigned",  # where a module was given the attribute
    "wrapped",  # where DistributedDataParallel was built
    "defined",  # the `forward` or `backward` of a custom Function, or the function that is checkpointed
    "segment",  # the call of `checkpoint`
    "cleared",  # a `zero_grad`
    "clipped",  # a clipping of gradients
    "cut",  # the `detach`, `no_grad` or other operation through which no gradient passes
    "computed",  # the operation in a custom `backward` that gave a gradient
    "averaged",  # the mean over a batch
    "gathered",  # a collective
    "raised",  # the exception, where nothing else is known
]

# What a list of expressions has to do with a fault.
SiteRole = Literal[
    "reads",  # they evaluated to the tensor
    "aliases",  # to any view of its storage
    "results",  # they passed on the result that an operation saved
    "stores",  # they passed the tensor on before it was spent
    "discarded",  # every gradient behind them is thrown away
    "entries",  # of those, the ones by which the value enters the code that computes the loss
    "freed",  # a backward has freed their saved tensors
    "outdated",  # a step has outdated their values
    "sources",  # they were split or expanded
    "modules",  # they call modules that have weights
    "calls",  # they call compiled code
    "cuts",  # they take a value out of the graph
    "unrecorded",  # they use weights under `no_grad`
    "needing",  # a derivative needs their graph, which grad mode keeps from being recorded
    "fills",  # they put an infinite constant into a tensor
    "leaking",  # the gradient of these calls of backward reaches another optimizer's weights
    "repeated",  # a later backward contains the loss of these
    "slips",  # a small change to one of them makes a custom backward right; the layout is its form and its factor
]

# What else is known of a fault.
Fact = Literal[
    "silent",  # torch raises nothing
    "hooked",  # the program's own saved-tensor hooks keep the tensor
    "output",  # the saved tensor is the operation's result
    "saver",  # the name of the operation that saved it
    "writer",  # of the one that wrote to it
    "user",  # of the one that used it
    "carried",  # the stale value is state, which each step renews
    "constant",  # the intervention that makes the stale value a constant
    "freed",  # a backward has freed its graph
    "trains",  # a step consumes gradients that this backward sends through the stale value
    "has_trained",  # or that the earlier backward sent through it
    "is_wasted",  # or the earlier one trained other weights, and what it sent through the value has been cleared
    "is_owned",  # an optimizer holds weights behind the stale value
    "needs_freed",  # a consumed gradient passes through saved tensors that were freed
    "needs_weights",  # or through weights that a step has changed since
    "by_grad",  # that backward was `autograd.grad`
    "holders",  # the expressions that name it
    "feeders",  # state behind it that is computed from its own past
    "reading",  # of a write to a leaf: "update", "copy" or "scratch"
    "copy",  # the intervention that gives a violation's write a copy
    "is_synchronised",  # the weights behind the stale value have changed, and no optimizer holds them
    "readings",  # the others that it has, each with its intervention, or None if no run can follow it
    "starves",  # detaching the value would leave an optimizer's weight untrained
    "compiler",  # "compile", "fullgraph", "aot_function" or "aot_module"
    "definition",  # where the compiled function begins
    "error",  # the exception's message
    "was",  # the exception's own kind
    "detail",  # a sentence with the numbers or names in question
    "names",  # the attributes, variables or expressions in question
    "container",  # the class of `torch.nn` that would register a value
    "positions",  # of a Function's inputs or gradients, or of an operation's operands
    "shapes",  # those of a Function's inputs, and those of the gradients that it returned
    "dtype",  # such as "float32"
    "value",  # of a term of the loss, or of an exponent
    "possible",  # in real training: only a second run could tell that it does any harm
    "undone",  # the program took the write back after the backward
    "skipped",  # every step was skipped for a gradient that is not finite
    "rewrapped",  # the term of the loss was told to require grad anew
    "exhausted",  # the iterator of weights that a clipping is given is used up
    "nested",  # the container holds further ones
    "mixed",  # it also holds what a container of `torch.nn` refuses: a function, or a key that is no name
    "factor",  # by which a gradient is wrong, if one number explains it
    "slip",  # how else it is wrong: "order" or "missing"
    "divisors",  # of one rank's means: see `accumulation.divisors`
    "counts",  # expressions for the count of a mean, and for that of its step: see `accumulation.spelling`
    "matters",  # a NaN was replaced by a number for which nothing speaks
]

# What the probe does to a program besides recording it. These interventions hold for the whole run.
Throughout = Literal[
    "snapshot",  # copy saved tensors, and compile nothing; every other intervention builds on this one
    "live",  # in place of the snapshot, and of any other: trace real training, and change nothing in it
    "bare",  # in place of the snapshot: follow operations for `compare`, and neither look for faults nor get past them
    # These carry a program past a fault.
    "retain",  # free no graph
    "create-graph",  # give each gradient a graph, as `create_graph=True` does
    "cut",  # send no gradient into what an earlier step has spent
    "cut-state",  # the same, but only for state that each step renews
    "replay",  # redo outdated operations at the current weights
    "legal-write",  # do a refused write in a way that autograd allows
    "own-memory",  # give expanded tensors memory of their own
    "copy-function-views",  # copy the views that custom Functions return
    "inference-as-no-grad",  # treat inference mode as `no_grad`
    "sink",  # detach on the way into numpy or deepcopy
    "pass-constant-loss",  # pass over a backward that has no graph
    "enable-grad",  # record, aside, the graph of a derivative that is taken with grad mode off
    # These bring out what an ordinary run would not show.
    "disturb-sinks",  # disturb what goes into a sink, to see whether training depends on it
    "float64",  # compute in float64, to tell rounding from a real difference
    "keep-gradients",  # write down the weights' gradients after each backward
    "take-gradients",  # train with those, in place of the program's own
    "disturb-measurements",  # make the clocks and the memory read otherwise, to see which output depends on them
    "weigh-zero-terms",  # give a weight to the terms that are multiplied by zero
    "sample-aliases",  # sample what other names see of the tensors that are written in place
    "count-stops",  # count the ways by which values leave the graph
    "check-formulas",  # hold each custom backward against its forward, which calls both again
    "other-loss",  # note what is computed from a loss that a right patch may report differently
    "map",  # measure each weight, for `safegrad map`
    "blame",  # find the operations that give a NaN or an infinity, and mend nothing
]
Intervention = Union[Throughout, Aimed]


def aimed(name: str | Kind, *arguments: Any) -> Aimed:
    """The arguments are those by which another run finds the same place."""
    return Aimed(json.dumps([name, *arguments]))


def is_aimed(intervention: Intervention) -> bool:
    return str(intervention).startswith("[")


def acts_on_graphs_only(intervention: Intervention) -> bool:
    """Whether it can be taken up just before autograd records its first operation: see `hosts.branching`."""
    name = json.loads(str(intervention))[0] if is_aimed(intervention) else intervention
    return name in ("retain", "cut", "cut-state", "replay", CONSTANT)


def weights_text(names: list[str]) -> str:
    """Such as "`net.image[0]`, `net.image[2]` (4 weights)"."""
    if len(names) == 1:
        return f"`{names[0]}`"
    owners = list(dict.fromkeys(name.rpartition(".")[0] or name for name in names))
    more = f" and {len(owners) - MOST_NAMES} more" if len(owners) > MOST_NAMES else ""
    listed = ", ".join(f"`{owner}`" for owner in owners[:MOST_NAMES])
    return f"{listed}{more} ({len(names)} weights)"
