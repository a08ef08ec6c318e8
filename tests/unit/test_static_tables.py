"""Every claim in the analyser's tables, put to real torch: a program that it reports must fail in the same way."""

import itertools
import re

import pytest
import torch
from unit.test_static import codes, failure

from safegrad.analysis.flow import operations

PRELUDE = "import torch\nimport torch.distributions as D\nimport torch.nn.functional as F\nfrom torch import nn\n"
TENSORS = {
    **dict.fromkeys("abc", "torch.rand(4, 4) / 2 + torch.eye(4) / 3"),
    **dict.fromkeys("uv", "torch.rand(4)"),
    **dict.fromkeys("pq", "torch.rand(4, 4, 4)"),
    **dict.fromkeys("jk", "torch.rand(4, 4, 4, 4)"),
    **dict.fromkeys("mn", "torch.rand(4, 4, 4, 4, 4)"),
    "square": "torch.eye(4)",
    "grid": "torch.rand(4, 2, 2, 2)",
    "index": "torch.arange(4)",
    "indices": "torch.zeros(4, 4, dtype=torch.long)",
    "mask": "torch.ones(4, 4, dtype=torch.bool)",
}
WITHOUT_GRADIENT = {"index", "indices", "mask"}


def each(names, arguments):
    return dict.fromkeys(names.split(), arguments)


# Any other operation is given `a`, or `a, b` if it has two operands.
ARGUMENTS = {
    **each("softmax log_softmax logsumexp cumsum cumprod roll repeat_interleave glu", "a, 1"),
    **each("clamp clip clamp_min clamp_max", "a, 0.4"),
    **each("flip layer_norm", "a, (4,)"),
    **each("flip", "a, (1,)"),
    **each("repeat tile", "a, (2, 2)"),
    **each("pad", "a, (1, 1)"),
    **each("group_norm", "p, 2"),
    **each("instance_norm", "p"),
    **each("adaptive_avg_pool1d max_pool1d avg_pool1d", "p, 2"),
    **each("adaptive_avg_pool2d max_pool2d avg_pool2d interpolate pixel_shuffle", "j, 2"),
    **each("linalg.cholesky", "square"),
    **each("linear", "a, b, u"),
    **each("bmm", "p, q"),
    **each("baddbmm", "a, p, q"),
    **each("mv", "a, u"),
    **each("dot outer", "u, v"),
    **each("conv1d conv_transpose1d", "p, q, u"),
    **each("conv2d conv_transpose2d", "j, k, u"),
    **each("conv3d conv_transpose3d", "m, n, u"),
    **each("grid_sample", "j, grid, align_corners=True"),
    **each("scaled_dot_product_attention addcmul addcdiv addmm", "a, b, c"),
    **each("embedding", "index, a"),
    **each("cross_entropy nll_loss", "a, index"),
    **each("kl_div", "a, b, reduction='sum'"),
    **each("masked_fill", "a, mask, 1.0"),
    **each("gather", "a, 0, indices"),
    **each("index_select", "a, 0, index"),
    **each("where", "mask, a, b"),
    **each("index_add index_copy", "a, 0, index, b"),
    **each("scatter scatter_add", "a, 0, indices, b"),
    **each("index_put", "a, (index,), b"),
    **each("lerp", "a, b, 0.3"),
    **each("bernoulli fill", "a, 0.5"),
}
LAYERS = {
    **each("Softmax LogSoftmax", ("1", "a")),
    **each("Upsample MaxPool2d AvgPool2d AdaptiveAvgPool2d", ("2", "j")),
    **each("MaxPool1d AdaptiveAvgPool1d", ("2", "p")),
    **each("MSELoss L1Loss SmoothL1Loss HuberLoss BCELoss BCEWithLogitsLoss", ("", "a, b")),
    **each("KLDivLoss", ("reduction='sum'", "a, b")),
    **each("CrossEntropyLoss NLLLoss", ("", "a, index")),
    **each("Linear", ("4, 4", "p")),
    **each("Conv1d ConvTranspose1d", ("4, 4, 3", "p")),
    **each("Conv2d ConvTranspose2d", ("4, 4, 3", "j")),
    **each("Conv3d ConvTranspose3d", ("4, 4, 3", "m")),
    **each("BatchNorm1d LayerNorm", ("4", "a")),
    **each("BatchNorm2d", ("4", "j")),
    **each("BatchNorm3d", ("4", "m")),
    **each("GroupNorm", ("2, 4", "j")),
    **each("Embedding", ("4, 4", "index")),
    **each("Dropout1d Flatten", ("", "p")),
    **each("Dropout2d", ("", "j")),
    **each("RNNCell GRUCell", ("4, 4", "a, b")),
    **each("LSTMCell", ("4, 4", "a, (b, c)")),
    **each("RNN GRU LSTM", ("4, 4", "p")),
    **each("Bilinear", ("4, 4, 4", "a, b")),
    **each("TransformerEncoderLayer", ("4, 2, 4", "p")),
    **each("TransformerDecoderLayer", ("4, 2, 4", "p, q")),
    **each("MultiheadAttention", ("4, 2", "p, q, q")),
}
FORMS = [
    *("a @ b", "p @ a", "a @ p", "p @ q", "j @ k", "a @ j", "u @ j", "j @ u", "j.transpose(0, 1) @ k", "a / b"),
    *("a.mT @ j.transpose(0, 1)", "p.transpose(0, 1) @ a", "F.linear(p.transpose(0, 1), a)", "F.linear(p, a)"),
    *("2 / a", "a / 2", "2 * a", "2 ** a", "a ** 2", "a ** b", "-a", "abs(a)", "1 - a", "a.norm('nuc')", "a.max()"),
    *("a.norm(p='fro')", "a.norm(1, dim=0)", "a.max(1).values", "a.topk(2)[0]", "a.sort()[0]", "torch.max(a, b)"),
    *("F.conv2d(j, k, padding='same')", "torch.einsum('ij,jk', a, b)", "torch.cat([a, b])", "torch.stack([a, b])"),
    *("a[0]", "a[None, ..., 1:]", "a[index]", "a[mask]", "a.T", "a.T.reshape(16)", "a.reshape(16)", "p.flatten(1)"),
    *("a.T.contiguous()", "a.double()", "a.float()", "a.view(2, 8)", "a.unsqueeze(0)", "a.narrow(0, 0, 2)"),
    *("a.chunk(2)[0]", "a.split(2)[1]", "a.unbind()[0]", "u.expand(2, 4)", "a.expand(4, 4)", "p.permute(2, 0, 1)"),
    *("D.Normal(a, b + 1).rsample()", "D.Normal(a, b + 1).log_prob(c)", "D.Categorical(a).log_prob(index)"),
    *("D.Categorical(logits=a).log_prob(index)", "D.Bernoulli(a).log_prob(b.round())"),
    *("F.dropout(a)", "F.dropout(a, 0.0)", "F.dropout(a, training=False)", "F.elu(a, 1.0, True)"),
]


def function_of(name):
    if name.startswith("linalg.") or (hasattr(torch, name) and not hasattr(torch.nn.functional, name)):
        return f"torch.{name}({{}})"
    return f"F.{name}({{}})" if hasattr(torch.nn.functional, name) else None


def programs(expression, setup=""):
    """For each choice of operands that require grad: a second backward, a write to each tensor, and a wrong rank."""
    names = [name for name in dict.fromkeys(re.findall(r"\b\w+\b(?![=(])", expression)) if name in TENSORS]
    floats = [name for name in names if name not in WITHOUT_GRADIENT]
    for wanted in itertools.product((False, True), repeat=len(floats)):
        trained = list(itertools.compress(floats, wanted))
        lines = [f"{n} = ({TENSORS[n]}).requires_grad_({n in trained}).clone()" for n in names]
        start = "\n".join([PRELUDE + setup, *lines, f"y = {expression}", "loss = y.sum()\n"])
        yield start + "loss.backward()\nloss.backward()\n"
        yield start + "y += 1\ny.sum().backward()\n"
        for name in (*names, "y"):
            yield start + f"with torch.no_grad():\n    {name}.fill_(1)\nloss.backward()\n"
        if setup:
            yield start + "loss.backward(retain_graph=True)\nopt.step()\nloss.backward()\n"
        if all(wanted):
            scope = {}
            exec(start, scope)
            yield start + f"if len(y.shape) != {scope['y'].dim()}:\n    torch.ones(()).backward()\n"


def confirmed(expression, setup=""):
    found = set()
    for program in programs(expression, setup):
        if reported := codes(program):
            # Of a saved view from `chunk` whose base has changed, torch complains as of a write to that view.
            assert failure(program) in reported | ({"SG402"} if "SG101" in reported else set()), program
            found |= reported
    return found


@pytest.mark.parametrize("name", operations.OPERATIONS)
def test_operation(name):
    operation = operations.OPERATIONS[name]
    arguments = ARGUMENTS.get(name, "a, b" if len(operation.operands) == 2 else "a")
    first, _, rest = arguments.partition(", ")
    call = function_of(name).format(arguments) if function_of(name) else f"{first}.{name}({rest})"
    found = confirmed(call + "[0]" * (operation.results > 1))
    assert ("SG201" in found) == operation.frees
    assert "SG101" in found or not operation.saves
    if hasattr(torch.Tensor, f"{name}_") and name != "baddbmm":
        confirmed(f"{first}.{name}_({rest})")


@pytest.mark.parametrize("name", operations.FILLS)
def test_fill(name):
    rest = ARGUMENTS.get(name, "a, b" if name == "copy" else "a").partition(", ")[2]
    assert "SG101" in confirmed(f"a.sin() + a.{name}_({rest})")


@pytest.mark.parametrize("expression", FORMS)
def test_form(expression):
    confirmed(expression)
    assert "SG201" in confirmed(f"({expression}).sin()")


@pytest.mark.parametrize(
    "name",
    [
        *operations.FUNCTION_LAYERS,
        *operations.WEIGHT_LAYERS,
        *operations.OPAQUE_LAYERS,
        *sorted(operations.DROPOUT_LAYERS),
    ],
)
def test_layer(name):
    settings, arguments = LAYERS.get(name, ("", "a"))
    setup = f"layer = nn.{name}({settings})\nopt = torch.optim.SGD([*layer.parameters(), nn.Parameter(torch.ones(1))])"
    first = "[0]" * (operations.OPAQUE_LAYERS.get(name, "h") != "h")
    found = confirmed(f"layer({arguments}){first}", setup)
    assert "SG201" in found or name in ("Flatten", "Upsample", "AdaptiveAvgPool1d", "AdaptiveAvgPool2d")


@pytest.mark.parametrize("name", [name for name, (_, at) in operations.FUNCTION_LAYERS.items() if at is not None])
def test_position_of_inplace(name):
    arguments = "0.5, " * operations.FUNCTION_LAYERS[name][1] + "True"
    assert "SG101" in confirmed(f"a.sin() + nn.{name}({arguments})(a)")


@pytest.mark.parametrize("name", sorted(operations.OPTIMIZERS))
def test_optimizer(name):
    assert "SG202" in confirmed("layer(a)", f"layer = nn.Linear(4, 4)\nopt = torch.optim.{name}(layer.parameters())")
