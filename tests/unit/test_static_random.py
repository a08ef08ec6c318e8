"""Random programs: whichever way their unknown conditions fall, one that is reported must fail in real torch."""

import random
import textwrap

import pytest
from unit.test_static import codes, failure

START = """\
import copy, os, torch
import torch.nn.functional as F
from torch import nn

def flag(name):
    return name in os.environ.get("SAFEGRAD_TEST_FLAGS", "")

hide = getattr(__import__("operator"), "getitem")
net, other = nn.Linear(4, 4), nn.Sequential(nn.Linear(4, 4), nn.ReLU(True))
opt, opt2 = torch.optim.SGD(net.parameters(), lr=0.1), torch.optim.Adam(other.parameters())
w = torch.rand(4, 4, requires_grad=True)
a, b, c, kept = net(torch.rand(4, 4)), torch.rand(4, 4), w * 1, [torch.rand(4, 4)]
"""
EXPRESSIONS = [
    *("X", "X + Y", "X * Y", "X @ Y", "X / Y", "X * 2", "X.tanh()", "X.sin()", "X.clone()", "X.detach()", "X.data"),
    *("X.T", "X[:]", "X.view(4, 4)", "X.reshape(4, 4)", "X.contiguous()", "X.float()", "X.double().float()"),
    *("net(X)", "other(X)", "net.weight", "w", "torch.rand(4, 4)", "torch.cat([X[:2], Y[2:]])", "X[0].expand(4, 4)"),
    *("X if flag('p') else Y", "hide([X], 0)", "hide(X, ...)", "kept[-1]", "sum(kept)", "X.split(4)[0]"),
    *("X[torch.arange(4)]", "torch.zeros_like(X)", "X.detach().requires_grad_()", "(X > 0).float()", "X.relu_()"),
]
STATEMENTS = [
    *["X = E"] * 10,
    *("X += Y", "X *= Y", "X[0] = Y[1]", "X.zero_()", "X.copy_(Y)", "X.data.mul_(2)", "kept.append(X)"),
    *["X.sum().backward()", "(X * Y).sum().backward(retain_graph=True)"] * 2,
    *("X.sum().backward(retain_graph=flag('q'))", "X.sum().backward(inputs=[w])", "kept[:] = [X]"),
    "torch.autograd.grad(X.sum(), [net.weight], allow_unused=True)",
    *("opt.step()", "opt2.step()", "opt.zero_grad()", "other.zero_grad()", "net.weight.grad = None"),
    *("net.requires_grad_(False)", "net.requires_grad_(True)", "hide([net], 0).requires_grad_(False)"),
    *("X.detach_()", "hide([X], 0).detach_()", "hide([X[0]], 0).add_(w[0])", "X.numpy()", "copy.deepcopy(X)"),
]
BLOCKS = [
    *("if flag('p'):", "if flag('q'):", "if not flag('p'):", "for _ in range(2):", "for _ in range(hide([3], 0)):"),
    *("with torch.no_grad():", "with torch.inference_mode():", "with torch.set_grad_enabled(flag('q')):"),
]
BATCHES, PROGRAMS = 3, 250


def block(rng, size, depth=0):
    lines = []
    for _ in range(size):
        if depth < 2 and rng.random() < 0.2:
            lines += [rng.choice(BLOCKS), textwrap.indent(block(rng, rng.randint(1, 3), depth + 1), "    ")]
        else:
            text = rng.choice(STATEMENTS).replace("E", rng.choice(EXPRESSIONS))
            lines.append("".join(rng.choice("abc") if letter in "XY" else letter for letter in text))
    return "\n".join(lines)


@pytest.mark.parametrize("seed", range(BATCHES))
def test_no_false_alarm(seed, monkeypatch):
    rng, reported = random.Random(seed), 0
    for _ in range(PROGRAMS):
        program = f"{START}{block(rng, rng.randint(3, 8))}\n"
        if codes(program):
            reported += 1
            outcomes = []
            for flags in ("", "p", "q", "pq"):
                monkeypatch.setenv("SAFEGRAD_TEST_FLAGS", flags)
                outcomes.append(failure(program))
            # A fault that lies wholly within a branch is certain to whoever takes that branch.
            assert any(outcomes) if "if " in program.removeprefix(START) else all(outcomes), program
    assert reported > PROGRAMS // 20
