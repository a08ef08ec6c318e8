"""The rules for saved tensors that are overwritten."""

from ...probe.vocabulary import OVERWRITTEN
from ..rule import Family, Rule, Symptom

SG101 = Rule(
    code="SG101",
    name="saved tensor overwritten",
    explanation=(
        "An operation saved a tensor for its backward, and the tensor was written to before backward read it. "
        'torch says "modified by an inplace operation". The fix clones the read that was saved, or makes the '
        "write produce a new tensor. Writing through `.data` only hides the error."
    ),
    before="h = torch.zeros(5, 3)\nfor i in range(1, 5):\n    h[i] = net(h[i - 1]) + x[i - 1]\nh.sum().backward()\n",
    after=(
        "h = torch.zeros(5, 3)\n"
        "for i in range(1, 5):\n"
        "    h[i] = net(h[i - 1].clone()) + x[i - 1]\n"
        "h.sum().backward()\n"
    ),
    symptoms=(
        Symptom(
            OVERWRITTEN,
            headline="{} is overwritten before backward reads it",
            located_by=("reads", "results", "saved"),
            errors=("modified by an inplace operation",),
            codemods=(
                "writes.clone_read",
                "writes.out_of_place",
                "writes.clone_before_write",
                "writes.unchain",
                "writes.ddp_buffers",
                "writes.own_statistics",
                "writes.defer_write",
                "writes.copy_alias",
            ),
            silent_code="SG102",
            needs_a_backward=True,
        ),
    ),
)

SG102 = Rule(
    code="SG102",
    name="saved tensor silently overwritten",
    explanation=(
        "As SG101, but autograd cannot see the write: it went through `.data`, numpy or DistributedDataParallel, "
        "updated frozen BatchNorm statistics, or lies in a checkpoint that is not reentrant. "
        "Nothing is raised, and the gradients are wrong."
    ),
    before="loss = net(x).square().sum()\nx.data.zero_()\nloss.backward()\n",
    after="loss = net(x.clone()).square().sum()\nx.data.zero_()\nloss.backward()\n",
)

FAMILY = Family(
    rules=(SG101, SG102),
    readings={
        "snapshot": "take gradients at the values that the forward saw, and change nothing else",
    },
)
