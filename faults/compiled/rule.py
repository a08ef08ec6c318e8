"""The rules for code that fails only when it is compiled."""

from ...probe.protocol import Kind
from ..rule import Family, Rule, Symptom

COMPILED_STEP = Kind("compiled-step")
COMPILED_JVP = Kind("compiled-jvp")
COMPILED_ONLY = Kind("compiled-only")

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
            headline="{} captures weights, which fails under compile",
            located_by=("jvp",),
            codemods=("compiled.jvp_closure",),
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

FAMILY = Family(
    rules=(SG301, SG302, SG303),
    readings={
        "eager": "the program as it runs without compilation",
    },
)
