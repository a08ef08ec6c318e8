"""The table of rules. Its text feeds `safegrad rule` and docs/rules.md, and its examples run as tests."""

from dataclasses import dataclass

SUSPICION = "SG901"
# Every example runs after these lines.
PRELUDE = """\
import torch

net = torch.nn.Linear(3, 3)
opt = torch.optim.SGD(net.parameters(), lr=0.1)
x = torch.randn(4, 3)
"""


@dataclass(frozen=True)
class Rule:
    code: str
    name: str
    kinds: tuple[str, ...]
    explanation: str
    before: str
    after: str


RULES = (
    Rule(
        "SG101",
        "saved tensor overwritten",
        ("overwritten",),
        "An operation saved a tensor for its backward, and the tensor was written to before backward read it. torch "
        'says "modified by an inplace operation". The fix clones the read that was saved, or makes the write produce '
        "a new tensor. Writing through `.data` only hides the error.",
        "h = torch.zeros(5, 3)\nfor i in range(1, 5):\n    h[i] = net(h[i - 1]) + x[i - 1]\nh.sum().backward()\n",
        "h = torch.zeros(5, 3)\nfor i in range(1, 5):\n    h[i] = net(h[i - 1].clone()) + x[i - 1]\n"
        "h.sum().backward()\n",
    ),
    Rule(
        "SG102",
        "saved tensor silently overwritten",
        (),
        "As SG101, but the write went through `.data`, numpy or DistributedDataParallel, where autograd cannot see it. "
        "Nothing is raised, and the gradients are wrong.",
        "loss = net(x).square().sum()\nx.data.zero_()\nloss.backward()\n",
        "loss = net(x.clone()).square().sum()\nx.data.zero_()\nloss.backward()\n",
    ),
    Rule(
        "SG201",
        "spent graph",
        ("spent", "compiled-spent"),
        'A backward reaches a graph that an earlier backward used. torch says "backward through the graph a second '
        'time". State that one step hands to the next is detached between them; a value derived from trained '
        "parameters is recomputed; two losses of one step are summed. Detaching the wrong one of these freezes "
        "parameters without an error, and `retain_graph=True` trains on old values.",
        "for _ in range(3):\n    x = net(x).tanh()\n    x.sum().backward()\n    opt.step()\n",
        "for _ in range(3):\n    x = net(x).tanh()\n    x.sum().backward()\n    opt.step()\n    x = x.detach()\n",
    ),
    Rule(
        "SG202",
        "step between a forward and its backward",
        ("stale",),
        "An optimizer changed weights that a graph had saved, and a backward then ran through that graph. The fix "
        "detaches across the two models, restricts the backward, moves the step or recomputes the forward.",
        "z = x.clone().requires_grad_()\nopt_z = torch.optim.SGD([z], lr=0.1)\nloss_z = net(z).square().sum()\n"
        "net(x).sum().backward()\nopt.step()\nloss_z.backward()\nopt_z.step()\n",
        "z = x.clone().requires_grad_()\nopt_z = torch.optim.SGD([z], lr=0.1)\n"
        "net(x).sum().backward()\nopt.step()\nloss_z = net(z).square().sum()\nloss_z.backward()\nopt_z.step()\n",
    ),
    Rule(
        "SG301",
        "backward or step in a function compiled whole",
        ("compiled-step",),
        "`aot_function`, `aot_module` and `torch.compile(fullgraph=True)` need one graph, which cannot hold a backward "
        "or an optimizer's step. Everything from the backward on moves out, in order, and the forward pass stays "
        "compiled. Under plain `torch.compile` a step is allowed.",
        "def train(x):\n    loss = net(x).square().sum()\n    loss.backward()\n    opt.step()\n    return loss\n\n\n"
        'fast = torch.compile(train, backend="aot_eager", fullgraph=True)\nloss = fast(x)\n',
        "def train(x):\n    loss = net(x).square().sum()\n    return loss\n\n\n"
        'fast = torch.compile(train, backend="aot_eager", fullgraph=True)\n'
        "loss = fast(x)\nloss.backward()\nopt.step()\n",
    ),
    Rule(
        "SG302",
        "compiled jvp captures weights",
        ("compiled-jvp",),
        "The weights that a function given to `torch.func.jvp` captures get tangents without memory, and compiled code "
        'fails on them: "ZeroTensors are immutable", an internal assertion, or a segmentation fault. torch 2.14 cures '
        "it. On earlier versions the fix passes the weights as primals with zero tangents, or turns off Inductor's "
        "buffer reuse where that is enough.",
        'norm = torch.nn.LayerNorm(3)\n\n\n@torch.compile(backend="aot_eager")\ndef slope(x, v):\n'
        "    return torch.func.jvp(norm, (x,), (v,))[1]\n\n\nslope(x, x.cos()).square().sum().backward()\n",
        'norm = torch.nn.LayerNorm(3)\n\n\n@torch.compile(backend="aot_eager")\ndef slope(x, v):\n'
        "    weights = dict(norm.named_parameters())\n"
        "    zeros = {key: torch.zeros_like(w) for key, w in weights.items()}\n"
        "    call = lambda w, z: torch.func.functional_call(norm, w, (z,))\n"
        "    return torch.func.jvp(call, (weights, x), (zeros, v))[1]\n\n\n"
        "slope(x, x.cos()).square().sum().backward()\n",
    ),
    Rule(
        "SG303",
        "fails only when compiled",
        ("compiled-only",),
        "The program runs with compilation off and fails with it on, for a reason that no other rule covers. safegrad "
        "names the place and has no fix, since turning compilation off is not one.",
        '@torch.compile(backend="aot_eager", fullgraph=True)\ndef size(y):\n    return y if y > 0 else -y\n\n\n'
        "y = net(x).sum()\n(size(y) + size(-y)).backward()\n",
        '@torch.compile(backend="aot_eager", fullgraph=True)\ndef size(y):\n    return y.abs()\n\n\n'
        "y = net(x).sum()\n(size(y) + size(-y)).backward()\n",
    ),
    Rule(
        "SG401",
        "write to a leaf",
        ("leaf",),
        "A leaf that requires grad, or a view of one, is written to while autograd records. An update or an "
        "initialisation goes under `no_grad`; a tensor that is only filled with results should not require grad; an "
        "input is copied first.",
        "net.bias[0] = 1.0\nnet(x).square().sum().backward()\nopt.step()\n",
        "with torch.no_grad():\n    net.bias[0] = 1.0\nnet(x).square().sum().backward()\nopt.step()\n",
    ),
    Rule(
        "SG402",
        "write to a view that autograd cannot follow",
        ("view", "function-view"),
        "Views from `chunk`, `split`, `unbind` or a loop over a tensor, and outputs of custom Functions and of modules "
        "with backward hooks, cannot be written to. The fix writes out of place, or takes the views one at a time.",
        "a, b = net(x).chunk(2)\na *= 2\n(a * b).sum().backward()\n",
        "a, b = net(x).chunk(2)\na = a * 2\n(a * b).sum().backward()\n",
    ),
    Rule(
        "SG403",
        "write to an expanded tensor",
        ("expanded",),
        "Several elements of an expanded tensor share one memory location, so it cannot be written to or be a primal "
        "of `jvp`. The fix clones it where it is expanded.",
        "h = net.bias.expand(4, 3).detach()\nh += x\nnet(h).square().sum().backward()\n",
        "h = net.bias.expand(4, 3).clone().detach()\nh += x\nnet(h).square().sum().backward()\n",
    ),
    Rule(
        "SG404",
        "`out=` with a tensor that requires grad",
        ("out",),
        "Autograd does not follow `out=`. The fix copies the result in, which every view of the target sees.",
        "h = torch.empty(4, 3)\ntorch.tanh(net(x), out=h)\nh.sum().backward()\n",
        "h = torch.empty(4, 3)\nh.copy_(torch.tanh(net(x)))\nh.sum().backward()\n",
    ),
    Rule(
        "SG405",
        "inference tensor used in training",
        ("inference",),
        "A tensor made under `inference_mode`, often a cache that an evaluation filled, cannot be saved for backward "
        "or written to later. The fix uses `no_grad` there, or clones the tensor.",
        "with torch.inference_mode():\n    h = x.cos()\nnet(h).square().sum().backward()\n",
        "with torch.no_grad():\n    h = x.cos()\nnet(h).square().sum().backward()\n",
    ),
    Rule(
        "SG406",
        "write to a captured tensor in a transform",
        ("captured",),
        "A function under a `torch.func` transform writes to a tensor from outside it. The fix writes out of place.",
        "def shifted(z, total=torch.ones(4, 3)):\n    total += net(z)\n    return total.sin()\n\n\n"
        "torch.func.jvp(shifted, (x,), (x.cos(),))[1].sum().backward()\n",
        "def shifted(z, total=torch.ones(4, 3)):\n    total = total + net(z)\n    return total.sin()\n\n\n"
        "torch.func.jvp(shifted, (x,), (x.cos(),))[1].sum().backward()\n",
    ),
    Rule(
        "SG501",
        "loss without a graph",
        ("no-graph",),
        "The loss went through `.item()`, `.data`, `torch.tensor` or numpy, and backward has nothing to follow. The "
        "fix keeps it in the graph. Adding `requires_grad=True` hides the error and trains nothing.",
        "loss = torch.tensor([net(row).square().sum() for row in x]).mean()\nloss.backward()\nopt.step()\n",
        "loss = torch.stack([net(row).square().sum() for row in x]).mean()\nloss.backward()\nopt.step()\n",
    ),
    Rule(
        "SG502",
        "tensor with a graph given to numpy or deepcopy",
        ("numpy", "deepcopy"),
        "numpy and `copy.deepcopy` refuse a tensor that has a graph. If the value is only logged or stored, the fix "
        "detaches it. If training depends on it, detaching would lose a gradient, and it has to stay in torch.",
        "y = net(x)\nprint(y.numpy())\ny.square().sum().backward()\n",
        "y = net(x)\nprint(y.detach().numpy())\ny.square().sum().backward()\n",
    ),
    Rule(
        SUSPICION,
        "possible fault",
        (),
        "One of the faults above, which the source suggests but does not make certain, as when it depends on a branch. "
        "Off unless selected. `safegrad fix` settles it by running the program.",
        "h = net(x).tanh()\nif x.abs().sum() > 0:\n    h += 1\nh.sum().backward()\n",
        "h = net(x).tanh()\nif x.abs().sum() > 0:\n    h = h + 1\nh.sum().backward()\n",
    ),
)
BY_CODE = {rule.code: rule for rule in RULES}
CODE_OF_KIND = {kind: rule.code for rule in RULES for kind in rule.kinds}
