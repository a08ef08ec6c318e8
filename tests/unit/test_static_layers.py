"""Layers that nothing calls. Real torch says which of them fail in every backward."""

import textwrap
from pathlib import Path

import pytest
import torch

from safegrad.analysis import static
from safegrad.source.text import SourceFile

LAYER = """\
import torch
from torch import nn


def doubled(h):
    return h.mul_(2)


class Layer({base}):
    def __init__(self, width, gain=2):
        super().__init__()
        self.linear = nn.Linear(width, width)
        self.gate = nn.Sequential(nn.Sigmoid(), nn.ReLU(True))
        self.gain = gain

    def forward(self, x, mask=None):
{body}
"""


def checked(body, base="nn.Module", more=""):
    text = LAYER.format(base=base, body=textwrap.indent(body, " " * 8)) + more
    sources = {Path("/project/layers.py"): SourceFile(Path("/project/layers.py"), text)}
    return text, static.static_findings(sources), static.suspicions(sources)


def fails(text):
    names = {}
    exec(text, names)
    output = names["Layer"](4)(torch.ones(2, 4, requires_grad=True) * 1)
    try:
        sum(each.sum() for each in (output if isinstance(output, tuple) else [output])).backward()
    except RuntimeError:
        return True
    return False


@pytest.mark.parametrize(
    "body",
    [
        "h = x.sigmoid()\nh *= 2\nreturn h",
        "h = torch.tanh(self.linear(x))\nh[0] = 0\nreturn x, h",
        "x += self.linear(x)\nreturn x",
        "return self.gate(x)",
        "return doubled(x.exp())",
        "h = x.softmax(-1)\nif self.gain > 1:\n    h *= self.gain\nreturn h",
        "h = x.sigmoid()\nreturn h * 2",
        "h = self.linear(x)\nh += x\nreturn h.relu_()",
        "h = x.sigmoid()\nh *= 2\nreturn h.detach() * x",
        "h = x.sigmoid()\nif mask is not None:\n    h *= mask\nreturn h",
        "with torch.no_grad():\n    h = x.sigmoid()\n    h *= 2\nreturn h * x",
    ],
)
def test_a_layer_is_suspected_if_its_backward_fails(body):
    text, certain, suspected = checked(body)
    assert (certain, [found.code for found in suspected]) == ([], ["SG101"] * fails(text))
    assert not any(found.stack("read") for found in suspected)


def test_a_base_class_from_another_library_does_not_hide_it():
    _, _, suspected = checked("h = x.sigmoid()\nh *= 2\nreturn h", base="lightning.LightningModule")
    assert len(suspected) == 1


def test_a_custom_functions_forward_may_write():
    assert checked("h = x.sigmoid()\nh *= 2\nreturn h", base="torch.autograd.Function")[2] == []


def test_a_layer_that_a_script_trains_is_reported_once():
    script = "Layer(4)(torch.ones(4, requires_grad=True)).sum().backward()\n"
    _, certain, suspected = checked("h = x.sigmoid()\nh *= 2\nreturn h", more=script)
    assert (len(certain), suspected) == (1, [])
