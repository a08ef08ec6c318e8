"""Seeded random training loops. Where `check` finds their order wrong, real torch must agree."""

import random
from collections import Counter
from pathlib import Path

import torch

from safegrad.analysis import static
from safegrad.source.text import SourceFile

START = """\
import copy
import torch
from torch.nn.utils import clip_grad_norm_
torch.manual_seed(0)
a, b = torch.nn.Linear(2, 2), torch.nn.Linear(2, 1)
data = torch.randn(4, 2)
"""
OPTIMIZERS = "opt_a = torch.optim.SGD(a.parameters(), lr=0.1)\nopt_b = torch.optim.SGD(b.parameters(), lr=0.1)\n"
BACKWARD = "b(a(x)).sum().backward()"
CLIP = "clip_grad_norm_(a.parameters(), 0.001)"
USUAL = ["opt_a.zero_grad()", BACKWARD, CLIP, "opt_a.step()"]
OTHERS = [*USUAL, "a.zero_grad()", "opt_b.zero_grad()", "opt_b.step()", "last = x.sum().item()"]
CONDITIONS = ["i > 0", "i == 0", "i % 2", "i == 3", "x[0] > 0"]
LOOPS = ["for i, x in enumerate(data):", "for i in range(4):\n    x = data[i]"]


def spelled(chance, statement, helpers):
    """The statement itself, or in a branch or a helper."""
    name, condition = f"helper{len(helpers)}", chance.choice(CONDITIONS)
    match chance.randrange(14):
        case 0:
            return f"if {condition}:\n        {statement}"
        case 1:
            return f"if {condition}:\n        continue\n    {statement}"
        case 2:
            return f"if {condition}:\n        {statement}\n    else:\n        {chance.choice(OTHERS)}"
        case 3 if "=" not in statement:
            return f"({condition}) and {statement}"
        case 4:
            helpers.append(f"def {name}(i, x):\n    if {condition}:\n        return\n    {statement}\n")
        case 5 | 6 | 7:
            helpers.append(f"def {name}(i, x):\n    {statement}\n")
        case _:
            return statement
    return f"{name}(i, x)"


def program(seed):
    chance = random.Random(seed)
    statements = USUAL + chance.sample(OTHERS, chance.choice([0, 0, 1, 2]))
    chance.shuffle(statements)
    helpers = []
    body = "".join(f"    {spelled(chance, statement, helpers)}\n" for statement in statements)
    # The analysis loses sight of what comes back from `copy.copy`.
    models = chance.choice(["", "a, b = copy.copy(a), copy.copy(b)\n"])
    first = chance.choice(["", "opt_a.zero_grad()\n"])
    return f"{START}{models}{OPTIMIZERS}{''.join(helpers)}{first}{chance.choice(LOOPS)}\n{body}"


def findings(text):
    return static.static_findings({Path("/main.py"): SourceFile(Path("/main.py"), text)})


def weights(text):
    variables = {}
    with torch.enable_grad():
        exec(text, variables)
    return [variables[name].weight.tolist() for name in "ab"]


def without(text, span):
    lines = text.splitlines(keepends=True)
    line = lines[span.line - 1]
    lines[span.line - 1] = f"{line[: span.column]}None{line[span.end_column :]}"
    return "".join(lines)


def is_real(text, finding):
    if finding.code == "SG753":
        return weights(text) == weights(without(text, finding.span))
    stepped = [name for name in "ab" if f"opt_{name}.step()" in text]
    return any(weights(text) == weights(text.replace(f"opt_{name}.step()", "None")) for name in stepped)


def test_a_reported_step_or_clip_changes_no_weight():
    counts = Counter()
    for text in map(program, range(200)):
        for finding in findings(text):
            counts[finding.code] += 1
            assert is_real(text, finding), text
    assert counts.keys() == {"SG752", "SG753"}
    assert min(counts.values()) >= 5
