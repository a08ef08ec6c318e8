"""Steps as frameworks take them. A closure that is called just once, as by Lightning, is no part of the step."""

import pytest
from harness import PRELUDE, printed, repair, repairs, write
from watching import in_a_fork

CASES = {case.id: case.values[0] for case in repairs()}
WHOLE_STEP = (
    PRELUDE
    + """\
net = mlp(3, 3)
opt = {optimizer}
for x in torch.randn(6, 5, 3):
    def closure():
        {clear}
        loss = net(x).square().mean()
        loss.backward()
        return loss
    print(opt.step(closure=closure).item())
show(net)
"""
)
ADAM = "torch.optim.Adam(net.parameters(), 0.1)"
LBFGS = "torch.optim.LBFGS(net.parameters(), max_iter=3)"


def with_empty_closures(text):
    """As under Lightning's manual optimization."""
    assert ".step()" in text
    return text.replace(".step()", ".step(lambda: None)")


def watched(folder, text, options):
    return in_a_fork(write(folder, {"main.py": text, "setup.py": ""}), options, "")[:3]


@pytest.mark.parametrize(
    "name",
    ["zero_grad between backward and step", "an optimizer for each task, and no clearing", "index tensor reused"],
)
def test_an_empty_closure_changes_no_repair(name, runner, tmp_path, capsys):
    result, patched = repair(runner, tmp_path, with_empty_closures(CASES[name].written))
    assert (result.status, result.findings[0].code) == ("verified", CASES[name].expected), result.details
    assert printed(patched, capsys) == pytest.approx(printed(CASES[name].meant, capsys), rel=1e-5)


def test_a_closure_that_never_clears_is_repaired(runner, tmp_path, capsys):
    result, patched = repair(runner, tmp_path, WHOLE_STEP.format(optimizer=ADAM, clear="pass"))
    assert (result.status, result.findings[0].code) == ("verified", "SG751"), result.details
    meant = WHOLE_STEP.format(optimizer=ADAM, clear="opt.zero_grad()")
    assert printed(patched, capsys) == pytest.approx(printed(meant, capsys), rel=1e-5)


@pytest.mark.parametrize(
    ("optimizer", "clear", "findings"),
    [(ADAM, "pass", 1), (ADAM, "opt.zero_grad()", 0), (LBFGS, "opt.zero_grad()", 0)],
    ids=["uncleared", "cleared", "several calls"],
)
def test_a_watched_closure_is_checked_and_trains_as_it_did(optimizer, clear, findings, tmp_path):
    text = WHOLE_STEP.format(optimizer=optimizer, clear=clear)
    output, warnings, raised = watched(tmp_path, text, {})
    assert (output, raised) == (watched(tmp_path, text, None)[0], "")
    assert warnings.count("\nSG751 ") == warnings.count("safegrad:") == findings, warnings


FRAMEWORK = """\
def fit(compute_loss, optimizer, batches):
    for batch in batches:
        optimizer.zero_grad()
        compute_loss(batch).backward()
        optimizer.step()
"""
CARRIES_STATE = """\
import sys
sys.path.append("../site-packages")
from framework import fit

net = mlp(3, 3)
net.h = torch.zeros(5, 3)

def compute_loss(x):
    net.h = (net(x) + net.h).tanh()
    return net.h.square().mean()

fit(compute_loss, torch.optim.SGD(net.parameters(), 0.1), torch.randn(6, 5, 3))
"""


def test_no_edit_is_shown_after_the_call_that_holds_every_step(tmp_path):
    write(tmp_path / "site-packages", {"framework.py": FRAMEWORK})
    _, _, crash = watched(tmp_path / "project", PRELUDE + CARRIES_STATE, {})
    assert "net.h = (net(x) + net.h.detach()).tanh()" in crash
    assert "net.h = net.h.detach()" not in crash


def test_the_edit_is_shown_after_a_call_that_a_loop_repeats(tmp_path):
    write(tmp_path / "site-packages", {"framework.py": FRAMEWORK})
    repeated = """\
import asyncio

async def batches():
    for x in torch.randn(6, 5, 3):
        yield x

async def train(net, optimizer):
    async for x in batches():
        fit(compute_loss, optimizer, [x])

asyncio.run(train(net, torch.optim.SGD(net.parameters(), 0.1)))
"""
    definitions = CARRIES_STATE[: CARRIES_STATE.index("fit(compute_loss")]
    _, _, crash = watched(tmp_path / "project", PRELUDE + definitions + repeated, {})
    assert "net.h = net.h.detach()" in crash
