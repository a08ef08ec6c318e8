"""The rules for custom Functions."""

from ...probe.vocabulary import EXPANDED, FUNCTION_VIEW, Kind
from ..rule import Family, Rule, Symptom

WRONG_COUNT = Kind("wrong-count")
WRONG_SHAPE = Kind("wrong-shape")
WRITES_GRADIENT = Kind("writes-gradient")
NOT_DIRTY = Kind("not-dirty")
SAVED_TOO_EARLY = Kind("saved-too-early")
KEPT_ON_CONTEXT = Kind("kept-on-context")


def _example(forward: str, backward: str, use: str) -> str:
    body = "\n        ".join
    return f"""\
class Scale(torch.autograd.Function):
    @staticmethod
    def forward(ctx, h, factor):
        {body(forward.splitlines())}

    @staticmethod
    def backward(ctx, grad):
        {body(backward.splitlines())}


h = net(x)
{use}
loss.backward()
opt.step()
"""


_FORWARD = "ctx.factor = factor\nreturn h * factor"
_BACKWARD = "return grad * ctx.factor, None"
_PLAIN = "loss = Scale.apply(h, 2.0).square().sum()"
_RESIDUAL = "loss = (h + Scale.apply(h, 2.0)).square().sum()"
_IN_PLACE = "Scale.apply(h, 2.0)\nloss = h.square().sum()"
_OVERWRITING = "loss = Scale.apply(h, factor := x.clone()).square().sum()\nfactor.fill_(1)"

SG841 = Rule(
    code="SG841",
    name="wrong number or shape of gradients",
    explanation=(
        "`backward` must return one gradient for each argument of `forward`, in its shape, with None for those that "
        "have none. The fix adds the missing None. One for a shape must equal finite differences. A gradient of the "
        "right shape is never questioned, since it may be a surrogate."
    ),
    before=_example(_FORWARD, "return grad * ctx.factor", _PLAIN),
    after=_example(_FORWARD, _BACKWARD, _PLAIN),
    symptoms=(
        Symptom(
            WRONG_COUNT,
            headline="{} returns the wrong number of gradients",
            located_by=("defined",),
            errors=("returned an incorrect number of gradients",),
            codemods=("functions.returned_gradients",),
            reading="contract",
            may_crash=True,
        ),
        Symptom(
            WRONG_SHAPE,
            headline="{} returns gradients that do not fit the inputs",
            located_by=("defined",),
            errors=("returned an invalid gradient at index", "returned a gradient different than None at position"),
            codemods=("functions.returned_gradients",),
            reading="finite-difference",
            may_crash=True,
        ),
    ),
)

SG842 = Rule(
    code="SG842",
    name="write to an incoming gradient",
    explanation=(
        "`backward` changes its `grad_output` in place. Autograd may have handed the same tensor to another branch, "
        "as an addition does, which then gets a corrupted gradient. The fix works on a copy."
    ),
    before=_example(_FORWARD, "return grad.mul_(ctx.factor), None", _RESIDUAL),
    after=_example(_FORWARD, _BACKWARD, _RESIDUAL),
    symptoms=(
        Symptom(
            WRITES_GRADIENT,
            headline="{} writes to its incoming gradient, which other branches may share",
            located_by=("defined",),
            codemods=("functions.own_tensors",),
            reading="contract",
            may_crash=True,
            must_differ=True,
            is_latent=True,
            may_be_harmless=True,
            raises_as=(EXPANDED,),
        ),
    ),
)

SG843 = Rule(
    code="SG843",
    name="missing mark_dirty",
    explanation=(
        "`forward` changes an input in place and does not call `ctx.mark_dirty`. Later uses of that input then skip "
        "the Function's backward."
    ),
    before=_example("ctx.factor = factor\nreturn h.mul_(factor)", _BACKWARD, _IN_PLACE),
    after=_example("ctx.factor = factor\nctx.mark_dirty(h)\nreturn h.mul_(factor)", _BACKWARD, _IN_PLACE),
    symptoms=(
        Symptom(
            NOT_DIRTY,
            headline="{} changes an input in place without `mark_dirty`",
            located_by=("defined",),
            codemods=("functions.own_tensors", "writes.copy_alias"),
            reading="contract",
            may_crash=True,
            must_differ=True,
            may_be_harmless=True,
            raises_as=(FUNCTION_VIEW,),
        ),
    ),
)

SG844 = Rule(
    code="SG844",
    name="tensor on ctx overwritten",
    explanation=(
        "A tensor that is kept as an attribute of `ctx` escapes the check that `save_for_backward` has. If it is "
        "written to before the backward, the gradients are wrong and nothing is raised. Nor is anything raised where "
        "`forward` itself overwrites what it has given to `save_for_backward`. The fix keeps a copy."
    ),
    before=_example(_FORWARD, _BACKWARD, _OVERWRITING),
    after=_example("ctx.factor = factor.clone()\nreturn h * factor", _BACKWARD, _OVERWRITING),
    symptoms=(
        Symptom(
            KEPT_ON_CONTEXT,
            headline="{} keeps a tensor on `ctx` that is overwritten before backward reads it",
            located_by=("defined",),
            codemods=("functions.own_tensors", "writes.copy_alias"),
            reading="contract",
            must_differ=True,
        ),
        Symptom(
            SAVED_TOO_EARLY,
            headline="{} overwrites a tensor that it has saved for its backward",
            located_by=("defined",),
            codemods=("functions.own_tensors",),
            reading="contract",
            must_differ=True,
            may_be_harmless=True,
        ),
    ),
)

FAMILY = Family(
    rules=(SG841, SG842, SG843, SG844),
    readings={"contract": "give the Function tensors of its own, and tell autograd what it does with its inputs"},
)
