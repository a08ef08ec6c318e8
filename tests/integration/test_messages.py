"""What `fix` says: one finding for one cause, its patch, the branches beside it, and whose error ended a run."""

import json
import re
import textwrap

import pytest
from harness import PRELUDE, repair, write
from surface import CARRYING, FAULTY, TWO_FAULTS, cli

from safegrad.repair.programs.examine import examine, findings_of
from safegrad.repair.search.screening import cut_alias, remaining_fault
from safegrad.source.discovery import load
from safegrad.source.text import SourceFile
from safegrad.verification.judge import Judge
from safegrad.verification.running.runs import Horizon, Program, Setup

TWO_READS = FAULTY.replace("loss = (w * x).sum()", "loss = (w * x).sum()\nloss = loss + (w.exp() * x).sum()")


@pytest.fixture
def fix(runner, tmp_path):
    return lambda text, *flags: cli("fix", ".", *flags, cwd=write(tmp_path, {"main.py": text}), runner=runner)


def headings(report):
    return re.findall(r"^SG\d+ (\S+)", report, re.MULTILINE)


def looped(body, before=""):
    start = PRELUDE + "net = mlp(3, 3)\nopt = sgd(net)\nmode = 1\n" + textwrap.dedent(before)
    end = "opt.zero_grad()\nh.sum().backward()\nopt.step()\n"
    return start + "for x in torch.randn(4, 5, 3):\n" + textwrap.indent(textwrap.dedent(body) + end, "    ")


def test_the_patch_stands_under_its_finding(fix):
    assert fix(FAULTY).stdout.splitlines()[4:7] == [
        "   fix      clone the read",
        "   -        loss = (w * x).sum()",
        "   +        loss = (w * x.clone()).sum()",
    ]


def test_a_finding_is_headed_by_the_line_to_change(fix):
    report = fix(CARRYING).stdout
    assert headings(report) == ["main.py:10:5"] and "used     main.py:7" in report
    assert "`h` at main.py:7 carries a graph" in report
    assert "\n            opt.step()\n   +        h = h.detach()\n" in report


def test_reads_that_share_a_write_are_one_finding_in_every_format(fix, tmp_path):
    report = fix(TWO_READS, "--diff").stderr
    assert len(headings(report)) == 1 and "   also     main.py:6  `x` is overwritten" in report
    assert len(headings(cli("check", ".", cwd=tmp_path).stdout)) == 1
    assert len(json.loads(fix(TWO_READS, "--diff", "--output-format", "json").stdout)) == 1


@pytest.mark.parametrize("flags", [(), ("--no-verify",)])
def test_two_causes_each_get_their_own_part_of_the_patch(flags, fix):
    _, *blocks = re.split(r"^SG101 ", fix(TWO_FAULTS, *flags).stdout, flags=re.MULTILINE)
    parts = sorted((block.split()[0], re.findall(r"\w\.clone", block)) for block in blocks)
    assert parts == [("main.py:5:14", ["a.clone"]), ("main.py:7:15", ["b.clone"])]


def test_a_patch_that_is_withheld_is_still_shown(fix):
    done = fix(FAULTY.replace("arange(3.0)", "zeros(3)"))
    assert done.returncode == 1 and "\nunverified" in done.stdout and "   +  " in done.stdout


SIBLINGS = {
    "else": ("h = net(x).tanh()\nif mode:\n    h *= 2\nelse:\n    h.add_(1)\n", "", ["h.add_(1)"]),
    "elif": (
        "h = net(x).tanh()\nif mode == 0:\n    h[0] = 1\nelif mode == 1:\n    h += 2\nelse:\n    h = h - 1\n",
        "",
        ["h[0] = 1"],
    ),
    "match": (
        "h = net(x).tanh()\nmatch mode:\n    case 1:\n        h *= 2\n    case _:\n        h /= 2\n",
        "",
        ["h /= 2"],
    ),
    "early return": (
        "h = scaled(net(x))\n",
        "def scaled(h):\n    if mode:\n        h = h.tanh()\n        h *= 2\n        return h\n"
        "    h = h.exp()\n    h *= 3\n    return h\n",
        ["h *= 3"],
    ),
    "another function": (
        "if mode:\n    h = one(x)\nelse:\n    h = two(x)\n",
        "def one(x):\n    h = net(x).tanh()\n    h *= 2\n    return h\n"
        "def two(x):\n    h = net(x).exp()\n    h *= 3\n    return h\n",
        ["h *= 3"],
    ),
    "a stored value": (
        "if mode:\n    h = net(x) + bank[-1]\n    bank.append(h.tanh())\n"
        "else:\n    h = net(x)\n    bank.append(h.exp())\n",
        "bank = [torch.zeros(5, 3)]\n",
        ["bank.append(h.exp())"],
    ),
    "a twin class": (
        "h = Wide().forward(x)\n",
        "class Wide:\n    def forward(self, x):\n        h = net(x).tanh()\n        h *= 2\n        return h\n"
        "class Deep:\n    def forward(self, x):\n        h = net(net(x)).tanh()\n        h *= 2\n        return h\n"
        "    def other(self, h):\n        h *= 2\n",
        ["h *= 2"],
    ),
    "a copy": ("h = net(x).tanh()\nif mode:\n    h *= 2\nelse:\n    h = h.clone()\n    h *= 3\n", "", []),
    "another tensor": ("h = net(x).tanh()\nif mode:\n    h *= 2\nelse:\n    mode += 1\n", "", []),
    "a patch after both arms": (
        "if mode:\n    h = net(x + h).tanh()\nelse:\n    h = net(x * h).tanh()\n",
        "h = torch.zeros(5, 3)\n",
        [],
    ),
}


@pytest.mark.parametrize(("body", "before", "expected"), SIBLINGS.values(), ids=SIBLINGS)
def test_the_same_fault_in_a_branch_that_did_not_run_is_named(body, before, expected, runner, tmp_path):
    text = looped(body, before)
    result, patched = repair(runner, tmp_path, text)
    notes = [re.match(r"note: .*main.py:(\d+) did not run", line) for line in result.details]
    named = [text.splitlines()[int(note[1]) - 1].strip() for note in notes if note]
    assert (result.status, result.is_settled, named) == ("verified", True, expected)
    assert all(line in patched for line in named)


def test_a_refusal_names_the_alias_and_the_write(runner, tmp_path):
    text = looped("h = net(x).tanh()\nseen = h[0]\nh *= 2\nh = h * seen.sum()\n")
    sources, _ = load([write(tmp_path, {"main.py": text})])
    examination = examine(runner, Program(("python", "main.py"), tmp_path), sources)
    finding = findings_of(examination)[0]
    assert remaining_fault(finding, sources).startswith("a fault remains at step 1: `net(x).tanh()`")
    assert remaining_fault(finding, sources).endswith("the write is `h *= 2`")

    def reason(new):
        patched = {path: SourceFile(path, text.replace("h *= 2", new)) for path in sources}
        return cut_alias(Judge(examination), examination.references[0], finding, patched)

    assert reason("h = h * 2").startswith("`seen` in `h = h * seen.sum()` shares the memory")
    assert reason("h.mul_(2)") is None


@pytest.mark.parametrize(
    "line",
    [
        "h = net(x) @ torch.ones(7, 7)",
        "h = net(x); sgd(net).add_param_group({'params': net.parameters()})",
        "h = net(x); open(None)",
        "h = net(x); torch.autograd.grad(h.sum(), torch.ones(1, requires_grad=True))",
        "h = net(x); h.register_hook(lambda grad: grad[:1])",
    ],
)
def test_an_error_that_passes_through_the_probe_is_the_programs(line, runner, tmp_path):
    sources, _ = load([write(tmp_path, {"main.py": looped(line + "\n")})])
    for interventions in (frozenset(), frozenset({"snapshot"})):
        run = runner.run(Program(("python", "main.py"), tmp_path), sources, Setup(Horizon(), interventions))
        assert run.failure["origin"] == "program", run.problem


def test_an_error_in_the_probes_own_code_is_not_blamed_on_the_program(fix):
    breaking = "import sys\nsys.modules['safegrad_probe.probe.recording.sketch'].torch = None\n"
    done = fix(looped("h = net(x)\n", breaking))
    assert done.returncode == 1 and "safegrad's own run broke" in done.stdout
    assert "probe/recording/sketch.py" in done.stdout and "not an autograd fault" not in done.stdout


@pytest.mark.parametrize(
    ("ending", "expected"),
    [
        ("raise ValueError('no shard')", "fails at main.py:5 with ValueError: no shard"),
        ("sys.exit('no shard')", "fails because rank 1 exits with status 1: no shard"),
        ("os.kill(os.getpid(), 9)", "fails because rank 1 was killed by SIGKILL"),
    ],
)
def test_a_ranks_own_end_is_shown(ending, expected, runner, tmp_path):
    text = f"import os, sys, torch\n\ndef work(rank):\n    if rank:\n        {ending}\n\n"
    text += "torch.multiprocessing.start_processes(work, nprocs=2, start_method='fork')\n"
    sources, _ = load([write(tmp_path, {"main.py": text})])
    assert runner.run(Program(("python", "main.py"), tmp_path), sources, Setup(Horizon())).problem == expected


def test_a_twin_of_a_guarded_operation_is_named_and_no_bracket_is_doubled(fix):
    report = fix(looped("p = net(x).sigmoid() * (x > 0)\nh = torch.pow((p + 0), 0.5) + torch.pow(1 - p, 0.5) + p**2\n"))
    assert "torch.pow((p + 0).clamp(min=1e-12), 0.5)" in report.stdout
    assert re.findall("other values: `(.+)`", report.stdout) == ["torch.pow(1 - p, 0.5)"]


def test_an_item_that_leaks_in_two_branches_is_detached_in_both(fix):
    text = looped("pair = (net(x).mean(), x)\nh = pair[0] * 2\n", "mean = None\n").replace("randn(4,", "randn(9,")
    text += "    if mean is None:\n        mean = pair[0]\n    else:\n        mean = (mean + pair[0]) / 2\n"
    assert fix(text).stdout.count("pair[0].detach()") == 2


def test_a_teacher_stays_in_the_block_that_a_term_has_to_leave(fix, tmp_path):
    body = "y = net(x)\nwith torch.no_grad():\n    target = teacher(x)\n    gap = F.mse_loss(y, target)\n"
    text = looped(body + "h = y.square().mean() + gap\n", "teacher = mlp(3, 3).eval()\n")
    fix(text, "--prefer", "finite-difference")
    assert (tmp_path / "main.py").read_text() == text.replace("        gap =", "    gap =")


def test_a_variable_that_torch_has_read_already_is_named(runner, tmp_path):
    program = """\
import os
os.environ["PYTORCH_JIT"] = "0"
import torch

@torch.jit.script
def folder(x):
    return os.getcwd()
"""
    result, _ = repair(runner, tmp_path, program)
    assert "sets PYTORCH_JIT, but safegrad imports torch first" in result.details[0]
