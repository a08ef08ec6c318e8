"""The rules for writes that autograd refuses."""

from ...probe.vocabulary import EXPANDED, FUNCTION_VIEW, Kind
from ..rule import Family, Rule, Symptom

LEAF = Kind("leaf")
VIEW = Kind("view")
UNTRACKED_VIEW = Kind("untracked-view")
OUT = Kind("out")
INFERENCE = Kind("inference")
CAPTURED = Kind("captured")
UNBATCHED = Kind("unbatched")
# Under `vmap`, some writes to an unbatched tensor raise this. Anywhere else it is an ordinary error of shapes.
BROADCAST_ERROR = "doesn't match the broadcast shape"

SG401 = Rule(
    code="SG401",
    name="write to a leaf",
    explanation=(
        "A leaf that requires grad, or a view of one, is written to while autograd records. An update or an "
        "initialisation goes under `no_grad`; a tensor that is only filled with results should not require "
        "grad; an input is copied first."
    ),
    before="net.bias[0] = 1.0\nnet(x).square().sum().backward()\nopt.step()\n",
    after="with torch.no_grad():\n    net.bias[0] = 1.0\nnet(x).square().sum().backward()\nopt.step()\n",
    symptoms=(
        Symptom(
            LEAF,
            headline="{} writes to a leaf that requires grad",
            located_by=("written",),
            errors=("leaf Variable that requires grad",),
            intervention="legal-write",
            codemods=("writes.leaf_write", "writes.out_of_place", "writes.clone_before_write", "writes.copy_alias"),
        ),
    ),
)

SG402 = Rule(
    code="SG402",
    name="write to a view that autograd cannot follow",
    explanation=(
        "Views from `chunk`, `split`, `unbind` or a loop over a tensor, views made under `no_grad`, and outputs of "
        "custom Functions and of modules with backward hooks, cannot be written to. The fix writes out of place, "
        "takes the views in a way that autograd can follow, or detaches the one made under `no_grad`."
    ),
    before="a, b = net(x).chunk(2)\na *= 2\n(a * b).sum().backward()\n",
    after="a, b = net(x).chunk(2)\na = a * 2\n(a * b).sum().backward()\n",
    symptoms=(
        # torch words this like the next, and the first match wins.
        Symptom(
            FUNCTION_VIEW,
            headline="{} writes to a view from a custom Function or a backward hook",
            located_by=("written",),
            errors=("created inside a custom Function",),
            intervention="copy-function-views",
            codemods=("writes.own_memory", "writes.out_of_place", "writes.clone_before_write", "writes.copy_alias"),
        ),
        Symptom(
            UNTRACKED_VIEW,
            headline="{} writes to a view that was made under `no_grad`",
            located_by=("written",),
            errors=("created in no_grad mode and is being modified",),
            intervention="legal-write",
            codemods=("writes.detach_view", "writes.out_of_place", "writes.clone_before_write", "writes.copy_alias"),
        ),
        Symptom(
            VIEW,
            headline="{} writes to one of several views that a single call made",
            located_by=("written",),
            errors=(
                "is a view and is being modified inplace",
                "is a view and its base or another view of its base has been modified",
                "view was created in no_grad mode",
            ),
            intervention="legal-write",
            codemods=(
                "writes.out_of_place",
                "writes.clone_before_write",
                "writes.index_views",
                "writes.split_views",
                "writes.copy_alias",
            ),
        ),
    ),
)

SG403 = Rule(
    code="SG403",
    name="write to an expanded tensor",
    explanation=(
        "Several elements of an expanded tensor share one memory location, so it cannot be written to or be a "
        "primal of `jvp`. The fix clones it where it is expanded."
    ),
    before="h = net.bias.expand(4, 3).detach()\nh += x\nnet(h).square().sum().backward()\n",
    after="h = net.bias.expand(4, 3).clone().detach()\nh += x\nnet(h).square().sum().backward()\n",
    symptoms=(
        Symptom(
            EXPANDED,
            headline="{} writes to an expanded tensor, whose elements share memory",
            located_by=("written",),
            errors=("more than one element of the written-to tensor",),
            intervention="own-memory",
            codemods=("writes.own_memory", "writes.out_of_place", "writes.clone_before_write", "writes.copy_alias"),
        ),
    ),
)

SG404 = Rule(
    code="SG404",
    name="`out=` with a tensor that requires grad",
    explanation=("Autograd does not follow `out=`. The fix copies the result in, which every view of the target sees."),
    before="h = torch.empty(4, 3)\ntorch.tanh(net(x), out=h)\nh.sum().backward()\n",
    after="h = torch.empty(4, 3)\nh.copy_(torch.tanh(net(x)))\nh.sum().backward()\n",
    symptoms=(
        Symptom(
            OUT,
            headline="{} uses `out=` with a tensor that requires grad",
            located_by=("written",),
            errors=("out=... arguments don't support automatic differentiation",),
            intervention="legal-write",
            codemods=("writes.out_argument", "writes.copy_alias"),
        ),
    ),
)

SG405 = Rule(
    code="SG405",
    name="inference tensor used in training",
    explanation=(
        "A tensor made under `inference_mode`, often a cache that an evaluation filled, cannot be saved for "
        "backward or written to later. The fix uses `no_grad` there, or clones the tensor."
    ),
    before="with torch.inference_mode():\n    h = x.cos()\nnet(h).square().sum().backward()\n",
    after="with torch.no_grad():\n    h = x.cos()\nnet(h).square().sum().backward()\n",
    symptoms=(
        Symptom(
            INFERENCE,
            headline="{} was made in inference mode, and training uses it",
            located_by=("reads", "saved", "written"),
            errors=("Inference tensors cannot be saved for backward", "Inplace update to inference tensor"),
            intervention="inference-as-no-grad",
            codemods=(
                "writes.inference_mode",
                "writes.clone_read",
                "writes.out_of_place",
                "writes.clone_before_write",
                "writes.copy_alias",
            ),
        ),
    ),
)

SG406 = Rule(
    code="SG406",
    name="write to a captured tensor in a transform",
    explanation=(
        "A function under a `torch.func` transform writes to a tensor from outside it, or under `vmap` to one that "
        "is not batched. The fix writes out of place, or makes the tensor from a batched one."
    ),
    before=(
        "def shifted(z, total=torch.ones(4, 3)):\n"
        "    total += net(z)\n"
        "    return total.sin()\n"
        "\n"
        "\n"
        "torch.func.jvp(shifted, (x,), (x.cos(),))[1].sum().backward()\n"
    ),
    after=(
        "def shifted(z, total=torch.ones(4, 3)):\n"
        "    total = total + net(z)\n"
        "    return total.sin()\n"
        "\n"
        "\n"
        "torch.func.jvp(shifted, (x,), (x.cos(),))[1].sum().backward()\n"
    ),
    symptoms=(
        Symptom(
            CAPTURED,
            headline="{} writes to a tensor that a `torch.func` transform has captured",
            located_by=("written",),
            errors=("would mutate a captured Tensor",),
            intervention="legal-write",
            codemods=("writes.out_of_place", "writes.clone_before_write", "writes.copy_alias"),
        ),
        Symptom(
            UNBATCHED,
            headline="{} writes batched values to a tensor that `vmap` has not batched",
            located_by=("written",),
            errors=("is not possible because there exists a Tensor `other`",),
            errors_under_vmap=(BROADCAST_ERROR,),
            intervention="legal-write",
            codemods=("writes.batch_tensor", "writes.out_of_place", "writes.copy_alias"),
        ),
    ),
)

FAMILY = Family(
    rules=(SG401, SG402, SG403, SG404, SG405, SG406),
    readings={
        "legal-write": "make the write in a way that autograd allows, with the same values",
        "update": "change the tensor itself, under all of its names",
        "copy": "write to a new tensor, which the other names of the old one do not see",
    },
)
