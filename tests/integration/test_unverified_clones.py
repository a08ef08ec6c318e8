"""Without a run, a clone is written only where it changes no value."""

import pytest
import torch
from harness import write
from surface import cli

from safegrad.codemods.writes.harmless_clones import FUNCTIONS, LAYERS

START = """\
import torch
import torch.nn.functional as F
from torch import nn
torch.manual_seed(0)
w = torch.randn(3, 3, requires_grad=True)
x = torch.randn(3, 3)
h = w + 1
"""
HARMLESS = [
    "y = w * x\nx.add_(1)",
    "y = x[0] @ w.t()\nx.add_(1)",
    "y = F.linear(x, weight=w)\nx.add_(1)",
    "y = w.mul(x)\nx.add_(1)",
    "y = h.exp()\ny += 1",
    "net = nn.Sequential(nn.Linear(3, 3), nn.ReLU(inplace=True))\ny = net(x)\nx.add_(1)",
]
# A clone would cure the crash, and `h` or `x` would miss a write.
HARMFUL = [
    "y = h[:, :2].sigmoid_()\ny *= 2",
    "y = F.relu(h, inplace=True)\ny *= 2",
    "y = F.relu(h, True)\ny *= 2",
    "act = nn.ReLU(inplace=True)\ny = act(h)\ny *= 2",
    "y = x * (w + x.add_(1))\nx.add_(1)",
]


def values(text):
    """Those of the forward pass, which the fault does not stop."""
    variables = {}
    exec(text.removesuffix("y.sum().backward()\n"), variables)
    return [variables[name].tolist() for name in "xhy"]


@pytest.mark.parametrize("body", HARMLESS + HARMFUL)
def test_a_clone_is_written_only_if_it_is_harmless(body, tmp_path):
    text = f"{START}{body}\ny.sum().backward()\n"
    done = cli("fix", "--no-verify", ".", cwd=write(tmp_path, {"main.py": text}))
    patched = (tmp_path / "main.py").read_text()
    assert "SG101" in done.stdout and values(patched) == values(text)
    assert (done.returncode, ".clone()" in patched) == ((0, True) if body in HARMLESS else (1, False))


def test_the_listed_operations_exist_and_torch_declares_that_they_alias_nothing():
    assert [name for name in LAYERS if not hasattr(torch.nn, name)] == []
    assert [name for name in FUNCTIONS if not hasattr(torch, name) and not hasattr(torch.nn.functional, name)] == []
    operators = [getattr(torch.ops.aten, name) for name in FUNCTIONS if hasattr(torch.ops.aten, name)]
    schemas = [operator.default._schema for operator in operators if "default" in operator.overloads()]
    assert len(schemas) > 50
    assert [schema.name for schema in schemas if any(argument.alias_info for argument in schema.arguments)] == []
