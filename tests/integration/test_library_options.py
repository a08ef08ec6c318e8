"""Faults inside a library, which the program causes through an option."""

import pytest
from harness import ALTERNATIVES, PRELUDE, repair, write

CHECKPOINTING_LIBRARY = """\
from torch import nn
from torch.utils.checkpoint import checkpoint

class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.layer, self.head = nn.Linear(3, 3).requires_grad_(False), nn.Linear(3, 3), nn.Linear(3, 1)

    def gradient_checkpointing_enable(self, gradient_checkpointing_kwargs={"use_reentrant": True}):
        self.options = gradient_checkpointing_kwargs

    def enable_input_require_grads(self):
        self.embed.register_forward_hook(lambda module, inputs, output: output.requires_grad_(True))

    def forward(self, x):
        return self.head(checkpoint(self.layer, self.embed(x), **self.options))

def prepare(model, gradient_checkpointing, **options):
    model.gradient_checkpointing_enable(**options)
"""
CHECKPOINTS_IN_A_LIBRARY = """\
import sys
sys.path.append("../site-packages")
from library import Model, prepare

net = Model()
{}
opt = sgd(net)
for x in torch.randn(4, 5, 3):
    opt.zero_grad()
    net(x).square().mean().backward()
    opt.step()
"""


@pytest.mark.parametrize(
    "option",
    [
        "net.gradient_checkpointing_enable()<<|\nnet.enable_input_require_grads()>>",
        'net.gradient_checkpointing_enable(gradient_checkpointing_kwargs={"use_reentrant": <<True|False>>})',
        'prepare(net, gradient_checkpointing=True<<|, gradient_checkpointing_kwargs={"use_reentrant": False}>>)',
    ],
)
def test_a_checkpoint_in_a_library_is_repaired_where_the_program_turns_it_on(option, runner, tmp_path):
    write(tmp_path / "site-packages", {"library.py": CHECKPOINTING_LIBRARY})
    (tmp_path / "project").mkdir()
    program = PRELUDE + CHECKPOINTS_IN_A_LIBRARY.format(option)
    result, patched = repair(runner, tmp_path / "project", ALTERNATIVES.sub(r"\1", program))
    assert (result.status, patched) == ("verified", ALTERNATIVES.sub(r"\2", program))
