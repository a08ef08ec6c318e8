"""A large saved tensor is copied only if it is overwritten, however that comes about."""

import pytest
from harness import PRELUDE, cases, judge_of, printed, repair, with_sample, write

from safegrad.verification.running.runs import Horizon, Program, Setup

LARGE = """\
net = nn.Linear(100, 100)
opt = sgd(net)
for step in range(4):
    x = torch.randn({rows}, 100)
    loss = net({read}).tanh().square().mean()
    {write}
    size = x.norm()
    opt.zero_grad()
    loss.backward()
    opt.step()
show(net)
"""
WRITES = {
    "an operator": "x *= 2",
    "a part": "x[3, 5] = 9",
    "data": "x.data.neg_()",
    "out": "torch.mul(x, 2, out=x)",
    "numpy": "x.numpy()[3, 5] = 9",
    "numpy, and then torch": "x.numpy()[3, 5] = 9; x.add_(1)",
    "a function that does not say so": "F.embedding(torch.arange(50), x, max_norm=1.0)",
    "a hook": "loss.register_hook(lambda _: x.data.mul_(2).sum() * 0 + 1)",
}
UNROLLED = """\
import resource
net = nn.Linear(1024, 1024)
peak = lambda: resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
net(torch.ones(1, 1024)).sum().backward()
h, start = torch.ones(1, 1024), peak()
for _ in range(100):
    h = net(h).tanh()
{write}
print(peak() - start)
h.sum().backward()
"""
HOOKS = {
    "keeps": ("lambda x: x", "lambda x: x", "verified"),
    "computes": ("lambda x: x.detach()", "lambda x: x * 1", "verified"),
    "copies": ("lambda x: x.detach().clone()", "lambda x: x", "clean"),
}


def large(write, read="x", rows="64"):
    return PRELUDE + LARGE.format(write=write, read=read, rows=rows)


def observed(runner, folder, text):
    program = Program(("python", "main.py"), write(folder, {"main.py": text}))
    return runner.run(program, {}, Setup(Horizon(), frozenset({"snapshot"})))


@pytest.mark.parametrize("name", WRITES)
def test_the_reference_has_the_values_that_were_saved(name, runner, tmp_path):
    judge = judge_of(runner, tmp_path, large(WRITES[name]))
    assert judge(large(WRITES[name], read="x.clone()")).status == "verified"
    assert judge(large(WRITES[name], read="x * 1.01")).status == "refuted"


@pytest.mark.parametrize(
    ("name", "rows", "runs"), [("data", "64", 1), ("numpy", "64", 2), ("numpy", "64 + step", 3)], ids=str
)
def test_only_a_write_that_went_unseen_costs_another_run(name, rows, runs, runner, tmp_path):
    before = runner.count
    run = observed(runner, tmp_path, large(WRITES[name], rows=rows))
    assert (run.iterations, run.has_silent_fault, runner.count - before) == (4, True, runs)


@pytest.mark.parametrize("change", ["", "net.weight.data.mul_(2)", "net.weight.detach().numpy()[0] = 0"])
def test_a_weight_is_copied_at_most_once_however_often_it_is_used(change, runner, tmp_path):
    run = observed(runner, tmp_path, PRELUDE + UNROLLED.format(write=change))
    assert (run.succeeded, bool(run.faults)) == (True, bool(change))
    assert float(run.output) < 40


@pytest.mark.parametrize("name", HOOKS)
def test_the_programs_own_hooks_give_back_what_was_saved(name, runner, tmp_path):
    pack, unpack, status = HOOKS[name]
    text = large("x *= 2").replace(
        "for step", f"torch.autograd.graph.saved_tensors_hooks({pack}, {unpack}).__enter__()\nfor step"
    )
    result, _ = repair(runner, tmp_path, text)
    assert result.status == status, result


def test_a_storage_may_be_freed_and_filled_again(runner, tmp_path):
    refill = "kept = x.clone(); x.untyped_storage().resize_(0); x.untyped_storage().resize_(25600); x.data.copy_(kept)"
    result, _ = repair(runner, tmp_path, large(refill))
    assert result.summary.startswith("no fault in 4 steps")


@pytest.mark.parametrize("case", with_sample(8, cases("overwritten/repaired.txt")[::2]))
def test_repairs_hold_where_no_tensor_is_copied_at_once(case, runner, tmp_path, capsys):
    as_on_a_device = "torch.Tensor.is_cpu = False\n"
    result, patched = repair(runner, tmp_path, case.written.replace(PRELUDE, PRELUDE + as_on_a_device))
    assert result.status in ("verified", "choice"), (result.summary, result.details)
    assert printed(patched.replace(as_on_a_device, ""), capsys) == pytest.approx(printed(case.meant, capsys), rel=1e-5)
