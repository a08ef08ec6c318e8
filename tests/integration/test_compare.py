"""`safegrad compare`, and the pairing of weights by value that `verify` shares with it."""

import json
import re
import shlex
import sys

import pytest
from harness import PRELUDE, cases, contents, python, write
from surface import cli, share

import safegrad

START = """\
import copy
import os
import sys

import torch.utils.checkpoint

B = "b" in sys.argv


def train(forward, opt, steps=4):
    for x in torch.randn(steps, 8, 3):
        opt.zero_grad()
        (forward(x) - 1).square().mean().backward()
        opt.step()


"""
A, B = "python train.py", "python train.py b"
SCALED = "net = mlp(3, 2)\ntrain(lambda x: net(x) * (1.1 if B else 1), sgd(net))\n"
RESUMING = """\
net = mlp(3, 2)
opt = {optimizer}
first, last = 0, {saved} if "save" in sys.argv else {saved} + 4
if B:
    saved = torch.load("saved.pt")
    net.load_state_dict(saved["net"])
    first = {saved}
    if "whole" in sys.argv:
        opt.load_state_dict(saved["opt"])
for step in range(first, last):
    opt.zero_grad()
    (net(torch.randn(8, 3, generator=torch.Generator().manual_seed(step))) - 1).square().mean().backward()
    opt.step()
torch.save({{"net": net.state_dict(), "opt": opt.state_dict()}}, "saved.pt")
"""
RANKS = """\
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard

rank, ranks = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
net = mlp(3, 2)
if ranks > 1:
    dist.init_process_group("gloo")
    net = fully_shard(net) if "shard" in sys.argv else net
opt = sgd(net)
for x in torch.randn(3, 8, 3):
    opt.zero_grad()
    net(x.chunk(ranks)[rank]).square().mean().backward()
    for weight in net.parameters() if ranks > 1 and "shard" not in sys.argv else ():
        dist.all_reduce(weight.grad)
    opt.step()
"""
GATED = """\
gate, up = nn.Linear(3, 4), nn.Linear(3, 4)
train(lambda x: gate(x).sigmoid() * up(x), torch.optim.Adam([*gate.parameters(), *up.parameters()], 1e-2))
"""
FUSED = """\
gate, up = nn.Linear(3, 4), nn.Linear(3, 4)
weight, bias = (nn.Parameter(torch.cat(parts)) for parts in zip(gate.parameters(), up.parameters()))
def gated(x):
    gate, up = F.linear(x, weight, bias).chunk(2, 1)
    return gate.sigmoid() * up
train(gated, torch.optim.Adam([bias, weight], 1e-2))
"""


@pytest.fixture
def project(runner, tmp_path, monkeypatch):
    share(runner, monkeypatch)
    monkeypatch.chdir(tmp_path)
    return lambda text: write(tmp_path, {"train.py": PRELUDE + START + text})


@pytest.mark.parametrize("case", cases("compare.txt"))
def test_the_verdict_the_step_and_the_line(case, project):
    folder = project(case.written.removeprefix(PRELUDE))
    found = safegrad.compare(A, B)
    stage, _, rest = case.expected.partition(" ")
    if stage in ("same", "unknown"):
        assert found.verdict == stage and rest in found.message, found
        return
    step, _, cause = rest.partition(" ")
    difference = found.difference
    assert found.verdict == "different", found
    assert (difference.stage, difference.step, difference.cause) == (stage, int(step), cause or None), found
    lines = (folder / "train.py").read_text().splitlines()
    marked = {row for row, line in enumerate(lines, 1) if line.endswith("# here")}
    assert marked <= {each.line.row for each in difference.lines}, found


@pytest.mark.parametrize(
    ("optimizer", "saved", "lost"),
    [("torch.optim.Adam(net.parameters())", 12, "`exp_avg`"), ("sgd(net, momentum=0.9)", 9, "`momentum_buffer`")],
)
def test_a_resumed_run_finds_its_place_beyond_the_steps_that_are_compared(optimizer, saved, lost, project, capsys):
    folder = project(RESUMING.format(optimizer=optimizer, saved=saved))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "argv", ["train.py", "save"])
        exec((folder / "train.py").read_text(), {})
    before = contents(folder)

    whole = safegrad.compare(f"{B} whole", A, steps=4)
    assert whole and f"A starts from the weights that B has after step {saved}" in whole.notes
    difference = safegrad.compare(A, B, steps=4).difference
    assert (difference.step, difference.cause) == (saved + 1, "optimizer-state")
    assert lost in difference.detail
    assert contents(folder) == before


def test_ranks_against_one_process(project):
    project(RANKS)
    ranks = f"{shlex.quote(sys.executable)} -m torch.distributed.run --standalone --nproc-per-node 2 train.py"
    assert safegrad.compare(A, f"{ranks} shard")
    summed = safegrad.compare(A, ranks).difference
    assert summed.cause == "factor" and "2 times" in summed.detail
    assert [each.line.text for each in summed.lines] == ["dist.all_reduce(weight.grad)"]


@pytest.mark.parametrize(
    ("feature", "forward"),
    [
        ("compile", "torch.compile(net, backend=lambda graph, _: lambda *given: [2 * y for y in graph(*given)])"),
        (
            "checkpoint",
            "lambda x: checkpoint(lambda x: F.dropout(net(x)), x, use_reentrant=False, preserve_rng_state=False)",
        ),
        ("autocast", "torch.autocast('cpu', torch.bfloat16)(lambda x: (net(x) + 300).float() - 300)"),
    ],
)
def test_without_takes_the_feature_out_and_refuses_a_program_that_lacks_it(feature, forward, project):
    project(f"from torch.utils.checkpoint import checkpoint\nnet = mlp(3, 2)\ntrain({forward}, sgd(net))\n")
    assert safegrad.compare(A, without=feature).verdict == "different"
    project(SCALED)
    lacking = safegrad.compare(A, without=feature)
    assert lacking.verdict == "unknown" and f"--without {feature} changes nothing" in lacking.message


ON_THE_GPU = """\
net = mlp(3, 2).cuda()
train(lambda x: net(x.cuda()) * (1.1 if B and torch.cuda.is_available() else 1), sgd(net))
"""


def test_without_cuda_claims_nothing_without_a_gpu_and_runs_b_on_the_stand_in(project, runner, monkeypatch):
    project(ON_THE_GPU)
    assert "no GPU" in safegrad.compare(A, without="cuda").message
    monkeypatch.setattr(runner, "has_cuda", True)
    pretended = safegrad.compare(A, without="cuda")
    assert pretended.verdict == "unknown" and "does not train on a GPU" in pretended.message
    on_the_stand_in = safegrad.compare(A, B)
    assert on_the_stand_in and str(on_the_stand_in).startswith("same on cpu (in place of cuda)")


@pytest.mark.cuda
def test_without_cuda_holds_the_gpu_against_the_cpu(tmp_path, monkeypatch):
    monkeypatch.chdir(write(tmp_path, {"train.py": PRELUDE + START + ON_THE_GPU}))
    same = safegrad.compare(A, without="cuda", python=sys.executable)
    assert str(same).startswith("same on cuda and cpu (in place of cuda)")
    assert safegrad.compare(B, without="cuda", python=sys.executable).difference.stage == "forward"


def test_a_known_fault_is_named_with_its_command(project):
    [case] = (each.values[0] for each in cases("compare.txt") if each.id == "gradients that are not cleared")
    project(case.written.removeprefix(PRELUDE))
    [fault] = safegrad.compare(A, B).difference.faults
    assert (fault.run, fault.code, fault.command) == ("B", "SG751", f"safegrad fix . -- {B}")


def test_json_and_the_page_keep_secrets_and_take_text_for_text(project):
    folder = project(SCALED.replace("sgd(net))", "sgd(net))  # <script>alert(1)</script>"))
    secret = "--hf-token hunter2hunter2 '<b>'"
    done = cli("compare", "--output-format", "json", "--html", "page.html", f"{A} {secret}", B, cwd=folder)
    report, page = json.loads(done.stdout), (folder / "page.html").read_text()
    assert (done.returncode, report["verdict"], report["commands"]) == (
        1,
        "different",
        [f"{A} --hf-token *** '<b>'", B],
    )
    difference = report["difference"]
    assert difference["size"] > 1000 * difference["noise"] > 0
    assert {each["name"] for each in difference["weights"]} == {
        "net.0.weight",
        "net.0.bias",
        "net.2.weight",
        "net.2.bias",
    }
    [line] = difference["lines"]
    assert (line["filename"], line["runs"]) == (str(folder / "train.py"), ["A", "B"])
    assert "hunter2" not in done.stdout + done.stderr + page
    assert "<script" not in page and "<b>" not in page and "&lt;script&gt;" in page
    # Two layers by four steps, for the gradients and for the updates.
    assert len(re.findall("<rect", page)) == 16


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((A,), "give two commands"),
        ((A, B, "--without", "compile"), "give two commands"),
        (("python", "train.py", "python", "train.py"), "each command as one string"),
        ((A, "--without", "dropout"), "--without takes one of"),
        ((A, "python 'train.py"), "no closing quotation"),
        ((A, ""), "a command is empty"),
        ((A, f"SEED=1 {A}"), "env SEED="),
        ((A, f"{A} | tee log"), "no shell reads a command"),
        ((A, B, "--html", "train.py"), "name the page to write"),
        ((A, "no-such-program train.py"), "command not found"),
        ((A, "python missing.py"), "cannot tell"),
    ],
)
def test_bad_input_exits_2_with_its_cause(arguments, message, project):
    folder = project(SCALED)
    before = contents(folder)
    done = cli("compare", *arguments, cwd=folder)
    assert done.returncode == 2 and message in done.stdout + done.stderr, done
    assert contents(folder) == before


def test_each_command_keeps_its_own_interpreter(tmp_path):
    """The second environment has a module that the first lacks."""
    assert python("-m", "venv", "--without-pip", "other", cwd=tmp_path).returncode == 0
    [packages] = (tmp_path / "other").glob("lib/*/site-packages")
    write(packages, {"base.pth": "\n".join(sys.path), "marker.py": ""})
    text = f"import importlib.util\nB = bool(importlib.util.find_spec('marker'))\n{SCALED}"
    write(
        tmp_path,
        {"train.py": PRELUDE + START + text, "pyproject.toml": f"[tool.safegrad]\npython = '{sys.executable}'\n"},
    )
    done = python("-m", "safegrad", "compare", A, "other/bin/python train.py", cwd=tmp_path)
    assert done.returncode == 1 and "`mul(1)` in A, `mul(1.1)` in B" in done.stdout, done


@pytest.mark.parametrize(
    ("new", "status"),
    [
        (FUSED, "verified"),
        (FUSED.replace("gate, up = F.", "up, gate = F."), "refuted"),
        (FUSED.replace("weight, bias).chunk", "weight, bias.detach()).chunk"), "refuted"),
        (FUSED.replace("1e-2))", "1e-2, weight_decay=1e-3))"), "refuted"),
        (GATED.replace("*gate.parameters(), *up.parameters()", "*up.parameters(), *gate.parameters()"), "verified"),
        (GATED.replace("*gate.parameters(), *up.parameters()", "*up.parameters()"), "refuted"),
    ],
    ids=["fused", "halves swapped", "bias cut off", "decay added", "reordered", "a layer left out"],
)
def test_verify_pairs_weights_by_value(new, status, project, tmp_path):
    write(tmp_path, {"old.py": PRELUDE + START + GATED, "new.py": PRELUDE + START + new})
    [result] = safegrad.verify("old.py", "new.py").results
    assert result.status == status, result.summary
