"""The rule for a `.grad` that is None where the program needs it."""

from ...probe.vocabulary import CONNECT, Kind
from ..rule import Family, Rule, Symptom

NOT_RETAINED = Kind("not-retained")
UPDATED = Kind("updated")
NOT_TRAINED = Kind("not-trained")
NOT_REACHED = Kind("not-reached")
NOT_THERE = Kind("not-there")

RETAIN_GRAD = "retain-grad"
NEW_LEAF = "new-leaf"
PASS_OVER = "pass-over"

_LOOP = """\
for _ in range(3):
    h = net(x)
{}    opt.zero_grad()
    h.tanh().sum().backward()
    net.bias.grad += h.grad.sum(0)
    opt.step()
"""

SG771 = Rule(
    code="SG771",
    name="`.grad` that is None",
    explanation=(
        "The program computes with a `.grad` that is None. If the tensor is not a leaf, the fix calls `retain_grad()`. "
        "If it comes from an update such as `w = w - 0.1 * w.grad`, the fix makes it a leaf again. If a loop over "
        "weights meets one that is frozen or unused, the fix passes it over, and if a `detach` or its like cuts the "
        "weight off, the fix takes that away. For those three, safegrad asks. It asks about `retain_grad()` too, if "
        "the tensor is computed from a gradient or carried over from an earlier backward. Where no backward has run, "
        "a `zero_grad` has, or the tensor does not require grad, it names the cause."
    ),
    before=_LOOP.format(""),
    after=_LOOP.format("    h.retain_grad()\n"),
    symptoms=(
        Symptom(
            NOT_RETAINED,
            headline="{} is None, since autograd keeps only the gradients of leaves",
            located_by=("used",),
            codemods=("gradients.retain_grad",),
            reading=RETAIN_GRAD,
        ),
        Symptom(
            UPDATED,
            headline="{} replaces a leaf by a computed tensor, whose `.grad` stays None",
            located_by=("made",),
            codemods=("gradients.new_leaf",),
            reading=NEW_LEAF,
        ),
        Symptom(
            NOT_TRAINED,
            headline="{} is None for a weight that the backward does not reach",
            located_by=("used",),
            codemods=("gradients.pass_over",),
            reading=PASS_OVER,
        ),
        Symptom(
            NOT_REACHED,
            headline="{} is None, since the loss is cut off from that weight",
            located_by=("used",),
            codemods=("exits.lift",),
            reading=CONNECT,
        ),
        Symptom(NOT_THERE, headline="{} is None", located_by=("used",), reading="have-gradient"),
    ),
)

FAMILY = Family(
    rules=(SG771,),
    readings={
        RETAIN_GRAD: "keep the gradient of that tensor",
        "have-gradient": "have a gradient there",
        NEW_LEAF: "make a new leaf of each update",
        PASS_OVER: "pass over the weights that have no gradient",
    },
)
