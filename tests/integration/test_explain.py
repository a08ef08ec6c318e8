"""`safegrad explain` on what real programs print when they crash."""

import os
import pty
import shlex

import pytest
from harness import python, safegrad, write

from safegrad.explain.logs.explanation import explain
from safegrad.explain.logs.reading import read_log
from safegrad.faults.registry import BY_CODE
from safegrad.faults.rule import PRELUDE

# The rules whose examples crash, in one process and with every version of torch.
CODES = ["SG101", "SG201", "SG202", "SG301", "SG303", "SG401", "SG402", "SG403", "SG404", "SG405", "SG406"]
CODES += ["SG501", "SG502", "SG841"]
MODEL = """\
import torch


class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(3, 3)

    def forward(self, x):
        h = self.layer(x).relu()
        h += 1
        return h.sum()


def train():
    loss = Net()(torch.randn(4, 3))
    loss.backward()
"""
ANOMALY = "torch.autograd.set_detect_anomaly(True)\n"
PROGRAMS = {
    **{f"{code}/main.py": PRELUDE + BY_CODE[code].before for code in CODES},
    "nan/main.py": PRELUDE + ANOMALY + BY_CODE["SG601"].before,
    "diverging/main.py": PRELUDE
    + "for step in range(40):\n    opt.zero_grad()\n    loss = 1000 * net(x).square().sum()\n"
    + "    loss.backward()\n    opt.step()\n    print('step', step, 'loss', loss.item())\n",
    "shapes/main.py": PRELUDE + "net(torch.ones(5))\n",
    "anomaly/main.py": MODEL + ANOMALY + "train()\n",
    "rich/main.py": MODEL
    + "import rich.console\ntry:\n    train()\nexcept RuntimeError:\n"
    + "    rich.console.Console(width=44, force_terminal=True).print_exception(show_locals=True)\n",
    **{f"{style}/test_net.py": MODEL + "def test_it():\n    train()\n" for style in ("long", "short")},
    **{
        f"{style}/main.py": f"import pytest\npytest.main(['--tb={style}', '--import-mode=importlib', 'test_net.py'])\n"
        for style in ("long", "short")
    },
}
# Forks share one import of torch. Each prints what the interpreter would, without the frame of this script.
RUN_ALL = """\
import os, pathlib, sys, traceback
import torch

torch.optim.SGD([torch.ones(1, requires_grad=True)])
for script in sorted(pathlib.Path.cwd().glob("*/main.py")):
    if os.fork() == 0:
        os.chdir(script.parent)
        log = os.open("log", os.O_WRONLY | os.O_CREAT)
        os.dup2(log, 1)
        os.dup2(log, 2)
        try:
            exec(compile(script.read_text(), str(script), "exec"), {"__name__": "__main__"})
        except Exception as error:
            traceback.print_exception(type(error), error, error.__traceback__.tb_next)
        sys.stdout.flush()
        os._exit(0)
    os.wait()
"""


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = write(tmp_path_factory.mktemp("runs"), PROGRAMS)
    done = python("-c", RUN_ALL, cwd=folder)
    assert done.returncode == 0, done.stderr
    return folder


def fault_in(folder):
    with (folder / "log").open("rb") as log:
        explanation = explain(read_log(log, "log"), folder)
    assert explanation.others == ()
    [fault] = explanation.faults
    return fault


def quoted(fault, *bases):
    return [lead.source for lead in fault.leads if not bases or lead.basis in bases]


@pytest.mark.parametrize("code", CODES)
def test_a_rules_example_gets_its_rule_and_a_line_of_its_own(code, runs):
    fault = fault_in(runs / code)
    assert fault.diagnosis.code == code
    assert fault.command.words == ("python", "main.py")
    assert quoted(fault, "log")[0] in BY_CODE[code].before


@pytest.mark.parametrize("code", sorted(set(CODES) - {"SG201"}))
def test_a_line_that_the_rules_fix_changes_is_named(code, runs):
    rule = BY_CODE[code]
    changed = set(rule.before.splitlines()) - set(rule.after.splitlines())
    # One fix only moves a line.
    expected = {line.strip() for line in changed} or {"opt.step()"}
    assert expected & set(quoted(fault_in(runs / code)))


@pytest.mark.parametrize("name", ["anomaly", "rich", "long", "short"])
def test_other_printers_of_tracebacks(name, runs):
    fault = fault_in(runs / name)
    assert (fault.diagnosis.code, fault.diagnosis.operation, fault.notes) == ("SG101", "Relu", ())
    assert quoted(fault, "log")[-1] == "loss.backward()"
    assert "h += 1" in quoted(fault)


def test_a_failing_test_is_run_again_by_pytest(runs):
    assert fault_in(runs / "long").command.words == ("python", "-m", "pytest", "test_net.py")


def test_anomaly_mode_names_the_forward_line(runs):
    assert quoted(fault_in(runs / "anomaly"), "log") == ["h = self.layer(x).relu()", "loss.backward()"]
    fault = fault_in(runs / "nan")
    assert (fault.diagnosis.code, fault.diagnosis.doubt) == ("SG601", "")
    assert ".sqrt()" in quoted(fault, "log")[0]


def test_a_diverging_loss_points_to_the_learning_rate(runs):
    fault = fault_in(runs / "diverging")
    assert fault.diagnosis.code == "SG604"
    assert "lr=0.1" in quoted(fault, "guess")[0]


def test_the_error_of_spawned_ranks_is_unwrapped(tmp_path):
    write(tmp_path, {"main.py": PRELUDE + BY_CODE["SG801"].before})
    crashed = python("main.py", cwd=tmp_path, env={**os.environ, "TORCH_DISTRIBUTED_DEBUG": "INFO"})
    result = safegrad("explain", cwd=tmp_path, input=crashed.stderr)
    assert result.stdout.startswith("SG801")
    assert "no gradient reaches spare\n" in result.stdout
    assert "net.spare = " in result.stdout
    assert "safegrad fix . -- python main.py\n" in result.stdout
    assert "also in the log" not in result.stdout


def test_a_log_from_elsewhere_is_explained_without_torch(runs, tmp_path):
    name = "[bold]my $HOME.py"
    write(tmp_path, {f"my project/{name}": PROGRAMS["SG402/main.py"]})
    log = (runs / "SG402" / "log").read_text().replace("main.py", name).replace("is a view", "\x07is a view")
    (tmp_path / "log.txt").write_text(log, encoding="utf-16")
    arguments = ("explain", "log.txt", "--project", "my project")
    result = python("-X", "importtime", "-m", "safegrad", *arguments, cwd=tmp_path)

    assert result.returncode == 0
    assert " torch\n" not in result.stderr and "safegrad.explain" in result.stderr
    assert f"my project/{name}:7  a *= 2" in result.stdout
    assert "\x07" not in result.stdout
    commands = [shlex.split(line) for line in result.stdout.splitlines() if line.startswith(("   cd", "   safegrad"))]
    assert commands[:3] == [
        ["cd", "my project"],
        ["safegrad", "fix", ".", "--", "python", name],
        ["safegrad", "run", "--", "python", name],
    ]


def test_other_commands_do_not_import_the_log_reader(tmp_path):
    result = python("-X", "importtime", "-m", "safegrad", "rule", cwd=tmp_path)
    assert "safegrad.cli.explaining" in result.stderr
    assert "safegrad.explain" not in result.stderr


def test_another_error_exits_1_and_is_named(runs):
    result = safegrad("explain", "log", cwd=runs / "shapes")
    assert result.returncode == 1
    assert "no fault that safegrad knows" in result.stdout
    assert "RuntimeError: mat1 and mat2" in result.stdout


@pytest.mark.parametrize(
    "arguments, message",
    [
        (["missing.log"], "missing.log: cannot be read"),
        (["."], "cannot be read"),
        ([], "the input is empty"),
        (["--project", "nowhere"], "no such folder"),
        (["--", "python", "train.py"], "takes no command"),
    ],
)
def test_bad_input_exits_2(arguments, message, tmp_path):
    result = safegrad("explain", *arguments, cwd=tmp_path, input="")
    assert result.returncode == 2
    assert message in result.stderr


def test_a_terminal_is_read_only_when_asked_for(tmp_path):
    keyboard, terminal = pty.openpty()
    try:
        refused = safegrad("explain", cwd=tmp_path, stdin=terminal)
        os.write(keyboard, b"RuntimeError: Trying to backward through the graph a second time\n\x04")
        pasted = safegrad("explain", "-", cwd=tmp_path, stdin=terminal)
    finally:
        os.close(keyboard)
        os.close(terminal)
    assert (refused.returncode, pasted.returncode) == (2, 0)
    assert "give a file" in refused.stderr
    assert pasted.stdout.startswith("SG201")
