"""The checks in analysis/checks/. Real torch says that each case has its fault."""

import warnings
from pathlib import Path

import pytest
import torch
from harness import PRELUDE, ROOT, cases, printed

from safegrad.analysis import static
from safegrad.faults import rule
from safegrad.faults.registry import BY_CODE
from safegrad.source.text import SourceFile

FOLDER = Path("/project")
CODES = {"SG701", "SG751", "SG752", "SG753", "SG822", "SG841", "SG842", "SG843", "SG861"}
FAULTS = {case.id: case.values[0] for case in cases("forms-faults.txt")}
OF_THE_FAMILIES = sorted(f"{path.parent.name}/{path.name}" for path in ROOT.glob("tests/cases/*/look-alikes.txt"))

pytestmark = pytest.mark.filterwarnings("ignore")


def project(files):
    return {FOLDER / name: SourceFile(FOLDER / name, text) for name, text in files.items()}


def forms(text, certain=True, **others):
    files = {"main.py": text} | {f"{name}.py": other for name, other in others.items()}
    find = static.static_findings if certain else static.suspicions
    return [finding for finding in find(project(files)) if finding.code in CODES]


def codes(text, certain=True, **others):
    return [finding.code for finding in forms(text, certain, **others)]


def run(text):
    variables = {"__name__": "__main__"}
    with warnings.catch_warnings(action="ignore"), torch.enable_grad():
        exec(compile(text, "main.py", "exec"), variables)
    return variables


@pytest.mark.parametrize("case", cases("forms-faults.txt"))
def test_fault_is_found_at_its_place(case):
    found = static.static_findings(project({"main.py": case.written}))
    assert [f"{finding.code} {finding.message.split('`')[1]}" for finding in found] == [case.expected]
    assert not forms(case.written, certain=False)
    assert not forms(case.meant)
    assert not forms(case.meant, certain=False)


@pytest.mark.parametrize("case", cases("forms-faults.txt"))
def test_fault_is_real(case, capsys):
    if case.expected.startswith("SG841"):
        run(case.meant)
        with pytest.raises(RuntimeError, match="incorrect number of gradients"):
            run(case.written)
    elif case.expected.startswith("SG861"):
        assert run(case.written)["kept"][-1].grad_fn
        assert not run(case.meant)["kept"][-1].grad_fn
    else:
        assert printed(case.written, capsys) != printed(case.meant, capsys)


@pytest.mark.parametrize("case", cases("forms-look-alikes.txt"))
def test_look_alike_is_left_alone(case):
    run(case.written)
    assert not forms(case.written)
    assert bool(forms(case.written, certain=False)) == (case.expected == "suspected")


@pytest.mark.parametrize("name", OF_THE_FAMILIES)
def test_no_alarm_in_the_look_alikes_of_a_family(name):
    assert [case.id for case in cases(name) if forms(case.values[0].written)] == []


@pytest.mark.parametrize(
    ("code", "role", "certain"),
    [
        ("SG701", "assigned", True),
        ("SG751", "step", True),
        ("SG752", "cleared", True),
        ("SG753", "clipped", True),
        ("SG822", "segment", True),
        ("SG841", "defined", True),
        ("SG842", "defined", False),
        ("SG843", "defined", False),
        ("SG861", "reads", True),
    ],
)
def test_example_of_a_rule(code, role, certain):
    [finding] = forms(rule.PRELUDE + BY_CODE[code].before, certain)
    places = [*finding.stack(role), *(site.span for site in finding.expressions(role))]
    assert (finding.code, places) == (code, [finding.span])
    assert finding.span.line == finding.span.end_line
    assert not forms(rule.PRELUDE + BY_CODE[code].after, certain)


@pytest.mark.parametrize(
    ("helpers", "expected"),
    [
        ("import math\n", ["SG751"]),
        ("import main\n", ["SG751"]),
        ("def reset(opt):\n    opt.zero_grad()\n", []),
        ("import some_trainer\n", []),
    ],
)
def test_imported_code_may_clear_gradients(helpers, expected):
    assert codes("import helpers\n" + FAULTS["clearing is commented out"].written, helpers=helpers) == expected


@pytest.mark.parametrize(
    ("other", "expected"),
    [
        ("class Other:\n    def f(self):\n        return self.layers\n", ["SG701"]),
        ("def weights(net):\n    return net.layers\n", []),
        ("def weights(net):\n    return getattr(net, 'layers')\n", []),
        ("from main import Net\nclass Sub(Net):\n    def f(self):\n        return self.layers\n", []),
    ],
)
def test_another_file_may_hand_out_the_weights(other, expected):
    assert codes(FAULTS["layers from a comprehension"].written, other=other) == expected


def test_optimizer_from_a_caller_that_is_not_in_sight():
    function = "def train(loss, opt{}):\n    loss.backward()\n    opt.zero_grad()\n    opt.step()\n"
    assert codes(PRELUDE + function.format("")) == []
    assert codes(PRELUDE + function.format(""), certain=False) == ["SG752"]
    assert codes(PRELUDE + function.format(": torch.optim.Optimizer")) == ["SG752"]


def test_loop_is_followed_through_another_file():
    helpers = "def update(loss, optimizer):\n    loss.backward()\n    optimizer.zero_grad()\n    optimizer.step()\n"
    main = "from helpers import update\nnet = mlp(3, 1)\nfor x in data:\n    update(net(x), sgd(net))\n"
    [finding] = forms(PRELUDE + main, helpers=helpers)
    assert finding.code == "SG752"
    assert [span.path.name for span in finding.stack("cleared")] == ["helpers.py", "main.py"]


UNREACHED = {
    "a class of another library": "import lib\nclass Model(lib.Module):\n    def fit(self):\n",
    "a nested function": "def outer():\n    def inner():\n",
    "after syntax without a model": "def fit():\n    match a:\n        case _: pass\n    if b:\n",
    "a branch that the script skips": "def fit(wanted=False):\n    if wanted:\n",
}


@pytest.mark.parametrize("name", UNREACHED)
def test_loop_that_no_script_gets_to(name):
    loop = ["opt = torch.optim.SGD(weights)", "for x in data:", "    net(x).backward()", "    opt.zero_grad()"]
    body = "".join(f"        {line}\n" for line in (*loop, "    opt.step()"))
    assert codes(f"{PRELUDE}{UNREACHED[name]}{body}fit()\n") == ["SG752"]


HARD = {
    "a long sum": "loss = " + " + ".join(["loss"] * 400),
    "a long chain of branches": "if a: pass\n" + "elif a: opt.step()\n" * 200,
    "names that stand for each other": "a = enumerate(b)\nb = zip(reversed(a))\nfor x in a:\n    opt.step()",
    "a function that returns itself": "def f(a):\n    return f(a)\nopt2 = f(f)\nfor x in y:\n    opt2.step()",
    "many bindings": "a = b\nb = a\n" * 100 + "for x in a:\n    a.step()",
}


@pytest.mark.parametrize("name", HARD)
def test_hard_source_ends_and_keeps_what_was_found(name):
    assert "SG841" in codes(f"{FAULTS['a forward without a context'].written}opt.step()\n{HARD[name]}\n")
