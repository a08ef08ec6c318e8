"""A derivative with grad mode off gets its graph, and nothing else does."""

import pytest
from harness import PRELUDE, judge_of, repair

ATTACK = (
    PRELUDE
    + """\
net = mlp(3, 1)
opt = sgd(net)
def target(x):
    with torch.no_grad():
        weight = net(x).exp()
    value = weight * net(x)
    (slope,) = torch.autograd.grad(value.sum(), x, retain_graph=True)
    return value, slope
for x in torch.randn(4, 5, 3):
    with torch.no_grad():
        value, slope = target(x.clone().requires_grad_())
        value = value.clone()
    opt.zero_grad()
    (net(x + slope) + value - 1).square().mean().backward()
    opt.step()
"""
)
ENABLED = ATTACK.replace("def target", "@torch.enable_grad()\ndef target")
LABELS = (
    PRELUDE
    + """\
net = mlp(3, 1)
opt, labels = sgd(net), torch.ones(5, 1)
def label(x):
    torch.set_grad_enabled(False)
    return 1 + net(x)
for x in torch.randn(4, 5, 3):
    opt.zero_grad()
    F.mse_loss(net(x), labels).backward()
    opt.step()
    labels = label(x)
"""
)
VALIDATION = (
    PRELUDE
    + """\
net = mlp(3, 1)
opt = sgd(net)
for x, phase in zip(torch.randn(4, 5, 3), ["train", "validate"] * 2):
    torch.set_grad_enabled(phase == "train")
    opt.zero_grad()
    net(x).square().mean().backward()
    opt.step()
"""
)


def test_what_was_a_constant_stays_one(runner, tmp_path):
    judge = judge_of(runner, tmp_path, ATTACK)
    assert (judge(ENABLED).status, judge(ENABLED).reference) == ("verified", "enable-grad")
    inner_block_gone = ENABLED.replace("no_grad():\n        weight", "enable_grad():\n        weight")
    assert judge(inner_block_gone).status == "refuted"
    target_trained = ENABLED.replace("        value = value.clone()\n", "")
    assert judge(target_trained).status == "refuted"


def test_the_results_of_an_evaluation_are_not_trained(runner, tmp_path):
    without_switch = LABELS.replace("    torch.set_grad_enabled(False)\n", "")
    assert not judge_of(runner, tmp_path, LABELS)(without_switch).is_accepted


@pytest.mark.parametrize("mode", ['phase == "train"', 'False) if phase != "train" else torch.set_grad_enabled(True'])
def test_a_validation_is_not_made_to_train(mode, runner, tmp_path):
    text = VALIDATION.replace('phase == "train"', mode)
    result, patched = repair(runner, tmp_path, text)
    assert (result.status, patched) == ("not fixed", text)
