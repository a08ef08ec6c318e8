"""The rules for code that fails only when it is compiled."""

from ...probe.vocabulary import Kind
from ..rule import Family, Rule, Symptom

COMPILED_STEP = Kind("compiled-step")
COMPILED_JVP = Kind("compiled-jvp")
COMPILED_ONLY = Kind("compiled-only")
COMPILED_RETAINED = Kind("compiled-retained")
COMPILED_TWICE = Kind("compiled-twice")

SG301 = Rule(
    code="SG301",
    name="backward or step in a function compiled whole",
    explanation=(
        "`aot_function`, `aot_module` and `torch.compile(fullgraph=True)` need one graph, which cannot hold a "
        "backward or an optimizer's step. Everything from the backward on moves out, in order, and the "
        "forward pass stays compiled. Under plain `torch.compile` a step is allowed."
    ),
    before=(
        "def train(x):\n"
        "    loss = net(x).square().sum()\n"
        "    loss.backward()\n"
        "    opt.step()\n"
        "    return loss\n"
        "\n"
        "\n"
        'fast = torch.compile(train, backend="aot_eager", fullgraph=True)\n'
        "loss = fast(x)\n"
    ),
    after=(
        "def train(x):\n"
        "    loss = net(x).square().sum()\n"
        "    return loss\n"
        "\n"
        "\n"
        'fast = torch.compile(train, backend="aot_eager", fullgraph=True)\n'
        "loss = fast(x)\n"
        "loss.backward()\n"
        "opt.step()\n"
    ),
    symptoms=(
        Symptom(
            COMPILED_STEP,
            headline="{} runs inside a function that is compiled whole",
            located_by=("backward", "step"),
            codemods=("compiled.step_out",),
            is_compilers=True,
        ),
    ),
)

SG302 = Rule(
    code="SG302",
    name="compiled jvp captures weights",
    explanation=(
        "The weights that a function given to `torch.func.jvp` captures get tangents without memory, and "
        'compiled code fails on them: "ZeroTensors are immutable", an internal assertion, or a segmentation '
        "fault. torch 2.14 cures it. On earlier versions the fix passes the weights as primals with zero "
        "tangents, or turns off Inductor's buffer reuse where that is enough."
    ),
    before=(
        "norm = torch.nn.LayerNorm(3)\n"
        "\n"
        "\n"
        '@torch.compile(backend="aot_eager")\n'
        "def slope(x, v):\n"
        "    return torch.func.jvp(norm, (x,), (v,))[1]\n"
        "\n"
        "\n"
        "slope(x, x.cos()).square().sum().backward()\n"
    ),
    after=(
        "norm = torch.nn.LayerNorm(3)\n"
        "\n"
        "\n"
        '@torch.compile(backend="aot_eager")\n'
        "def slope(x, v):\n"
        "    weights = dict(norm.named_parameters())\n"
        "    zeros = {key: torch.zeros_like(w) for key, w in weights.items()}\n"
        "    call = lambda w, z: torch.func.functional_call(norm, w, (z,))\n"
        "    return torch.func.jvp(call, (weights, x), (zeros, v))[1]\n"
        "\n"
        "\n"
        "slope(x, x.cos()).square().sum().backward()\n"
    ),
    symptoms=(
        Symptom(
            COMPILED_JVP,
            outlives_its_cure=True,
            headline="{} captures weights, which fails under compile",
            located_by=("jvp",),
            codemods=("compiled.jvp_closure", "compiled.jvp_tensors"),
            is_compilers=True,
        ),
    ),
)

SG303 = Rule(
    code="SG303",
    name="fails only when compiled",
    explanation=(
        "The program runs with compilation off and fails with it on, for a reason that no other rule covers. "
        "safegrad names the place and has no fix, since turning compilation off is not one."
    ),
    before=(
        '@torch.compile(backend="aot_eager", fullgraph=True)\n'
        "def size(y):\n"
        "    return y if y > 0 else -y\n"
        "\n"
        "\n"
        "y = net(x).sum()\n"
        "(size(y) + size(-y)).backward()\n"
    ),
    after=(
        '@torch.compile(backend="aot_eager", fullgraph=True)\n'
        "def size(y):\n"
        "    return y.abs()\n"
        "\n"
        "\n"
        "y = net(x).sum()\n"
        "(size(y) + size(-y)).backward()\n"
    ),
    symptoms=(
        Symptom(
            COMPILED_ONLY,
            headline="{} fails only when it is compiled",
            located_by=("raised",),
            is_compilers=True,
        ),
    ),
)

SG304 = Rule(
    code="SG304",
    name="retained graph of compiled code",
    explanation=(
        "A compiled backward reuses the memory of the tensors that its forward saved, which torch calls donating "
        "them. It then refuses `retain_graph=True`, often only once a second loss sets in. The fix turns "
        "donation off, which costs some memory. Everything stays compiled."
    ),
    before=(
        'fast = torch.compile(lambda x: net(x).sin().sin(), backend="aot_eager")\n'
        "for keep in (False, True):\n"
        "    fast(x).sum().backward(retain_graph=keep)\n"
    ),
    after=(
        "import torch._functorch.config\n"
        "\n"
        "torch._functorch.config.donated_buffer = False\n"
        'fast = torch.compile(lambda x: net(x).sin().sin(), backend="aot_eager")\n'
        "for keep in (False, True):\n"
        "    fast(x).sum().backward(retain_graph=keep)\n"
    ),
    symptoms=(
        Symptom(
            COMPILED_RETAINED,
            headline="{} retains the graph of compiled code, which donates its saved tensors",
            located_by=("read",),
            errors=("non-empty donated buffers",),
            codemods=("compiled.donated_buffers",),
            is_compilers=True,
        ),
    ),
)

SG305 = Rule(
    code="SG305",
    name="second derivative of compiled code",
    explanation=(
        "A compiled backward has no derivative of its own. A gradient penalty needs one, and so do `jvp`, `hvp` "
        "and `hessian` of `torch.autograd.functional`. The fix gives those calls the plain module, which has the "
        "same weights, and the other calls stay compiled. If there are no others, the inner derivative has to be "
        "taken with `torch.func`, inside compiled code. safegrad writes that for a `jvp` only."
    ),
    before=(
        'fast = torch.compile(net, backend="aot_eager")\n'
        "(slope,) = torch.autograd.grad(fast(x.requires_grad_()).tanh().sum(), x, create_graph=True)\n"
        "(fast(x).sum() + slope.square().sum()).backward()\n"
    ),
    after=(
        'fast = torch.compile(net, backend="aot_eager")\n'
        "(slope,) = torch.autograd.grad(net(x.requires_grad_()).tanh().sum(), x, create_graph=True)\n"
        "(fast(x).sum() + slope.square().sum()).backward()\n"
    ),
    symptoms=(
        Symptom(
            COMPILED_TWICE,
            headline="{} is differentiated twice, which compiled code cannot be",
            located_by=("made",),
            errors=("support double backward",),
            codemods=("compiled.plain_call", "compiled.forward_jvp"),
            is_compilers=True,
        ),
    ),
)

FAMILY = Family(
    rules=(SG301, SG302, SG303, SG304, SG305),
    readings={
        "eager": "the program as it runs without compilation",
    },
)
