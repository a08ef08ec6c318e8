"""The rules for checkpointed segments."""

from ...probe.vocabulary import NO_GRAPH, Kind
from ..rule import Family, Rule, Symptom

CUT_SEGMENT = Kind("cut-segment")
OTHER_RECOMPUTATION = Kind("other-recomputation")

NO_CHECKPOINT = "no checkpoint"  # the cure for both
CALLEE = "<callee>"  # in a name: the module that is checkpointed, or whose method is

_IMPORT = "from torch.utils.checkpoint import checkpoint\n\n"
_FIRST_LAYER = _IMPORT + "h = checkpoint(net, x, use_reentrant={})\nnet(h).square().sum().backward()\nopt.step()\n"
_CLOSURE = (
    _IMPORT
    + """\
h = net(x)
for scale in (2.0, 3.0):
    h = checkpoint(lambda t{}: (scale * t).sin(), h, use_reentrant=True)
h.sum().backward()
opt.step()
"""
)

SG821 = Rule(
    code="SG821",
    name="segment that gives its weights no gradient",
    explanation=(
        "A reentrant checkpoint joins the graph only through the tensors that it takes and returns directly. If none "
        "of its inputs requires grad, as behind a frozen embedding, the weights inside get nothing. The fix passes "
        "`use_reentrant=False`. For a checkpoint inside transformers, it changes the option that turns it on, or adds "
        "`enable_input_require_grads()`. Turning checkpointing off is never a fix."
    ),
    before=_FIRST_LAYER.format(True),
    after=_FIRST_LAYER.format(False),
    symptoms=(
        Symptom(
            CUT_SEGMENT,
            headline="{} is reentrant and returns no graph, so the weights inside get no gradient",
            located_by=("segment",),
            codemods=("segments.not_reentrant", "segments.library_option"),
            reading="no-checkpoint",
            may_crash=True,
            must_differ=True,
            raises_as=(NO_GRAPH,),
        ),
    ),
)

SG822 = Rule(
    code="SG822",
    name="segment that recomputes other values",
    explanation=(
        "A checkpointed function runs again in the backward. If it reads a loop variable, an attribute or a cache "
        "that has changed by then, the gradients belong to another computation. torch notices only if a shape "
        "differs. The fix binds what the function read the first time."
    ),
    before=_CLOSURE.format(""),
    after=_CLOSURE.format(", scale=scale"),
    symptoms=(
        Symptom(
            OTHER_RECOMPUTATION,
            headline="{} recomputes other values than its forward pass had",
            located_by=("segment",),
            errors=("have different metadata than during the forward", "A different number of tensors was saved"),
            codemods=("segments.bind_closure", "segments.keep_state"),
            reading="no-checkpoint",
            may_crash=True,
            must_differ=True,
        ),
    ),
)

FAMILY = Family(rules=(SG821, SG822), readings={"no-checkpoint": "give the gradients of the run without checkpointing"})
