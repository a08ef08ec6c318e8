"""Late faults: what is traced and recorded before them, and that none of it lets a wrong patch through."""

import sys

import pytest
from harness import PRELUDE, judge_of, printed, repair, safegrad, write

from safegrad.repair.programs.examine import examine
from safegrad.source.discovery import load
from safegrad.verification.running.runner import Runner
from safegrad.verification.running.runs import Horizon, Program, Setup

LATE = PRELUDE + (
    "net = mlp(3, 3)\n"
    "opt = sgd(net)\n"
    "for step, x in enumerate(torch.randn(304, 4, 3), 1):\n"
    "    h = net(x).tanh()\n"
    "    if step >= 300:\n"
    "        h *= 2\n"
    "    loss = (h - x).square().mean()\n"
    "    opt.zero_grad()\n"
    "    loss.backward()\n"
    "    opt.step()\n"
    "    last = loss.item()\n"
    "show(net)\n"
)
LATE_FIXED = LATE.replace("h *= 2", "h = h * 2")
ACTING = PRELUDE + (
    "net = mlp(3, 3)\n"
    "opt = sgd(net)\n"
    "state, total = torch.ones(3), 0\n"
    "for step in range(504):\n"
    "    with torch.no_grad():\n"
    "        state = net(state).sin()\n"
    "    total += state.sum().item()\n"
    "    if step >= 500:\n"
    "        h = net(state).tanh()\n"
    "        h *= 2\n"
    "        opt.zero_grad()\n"
    "        h.sum().backward()\n"
    "        opt.step()\n"
    "print(total)\n"
    "show(net)\n"
)


@pytest.fixture(scope="module")
def patient():
    with Runner({}, sys.executable, "cpu", Horizon(50, 300), timeout=900) as started:
        yield started


def examined(runner, folder, text):
    sources, _ = load([write(folder, {"main.py": text})])
    return examine(runner, Program(("python", "main.py"), folder), sources)


def observed(runner, folder, text):
    sources, _ = load([write(folder, {"main.py": text})])
    run = runner.run(Program(("python", "main.py"), folder), sources, Setup(Horizon(1000), frozenset({"snapshot"})))
    assert run.succeeded, run.problem
    return run


def test_steps_long_before_a_crash_are_neither_all_traced_nor_all_recorded(patient, tmp_path):
    examination = examined(patient, tmp_path, LATE)
    record = examination.observed.records["main"]
    recorded = [step["iteration"] for step in record["steps"]]
    assert recorded[64:] == [80, 96, 112, 128, 160, 192, 224, 256, *range(284, 305)]
    assert len(record["graphs"]) < 100
    assert [fault["iteration"] for fault in record["faults"]] == [300]


@pytest.mark.parametrize("text", [LATE, ACTING], ids=["after training", "after acting"])
def test_a_late_fault_is_repaired(patient, tmp_path, capsys, text):
    result, patched = repair(patient, tmp_path, text)
    assert result.status == "verified"
    assert printed(patched, capsys) == pytest.approx(printed(text.replace("h *= 2", "h = h * 2"), capsys))


def test_a_change_at_a_step_that_is_not_recorded_shows_in_the_weights(patient, tmp_path):
    judge = judge_of(patient, tmp_path, LATE)
    assert judge(LATE_FIXED).status == "verified"
    skipping = LATE_FIXED.replace("loss.backward()", "(loss * (step != 200)).backward()")
    assert judge(skipping).status == "refuted"


def test_a_change_to_what_an_untraced_loop_reads_out_is_refuted(patient, tmp_path):
    fixed = ACTING.replace("h *= 2", "h = h * 2")
    original = ACTING.replace("    total += state", "    seen = state\n    total += seen")
    shifted = fixed.replace("    total += state", "    seen = state + (300 < step < 400)\n    total += seen")
    verdict = judge_of(patient, tmp_path, original)(shifted)
    assert (verdict.status, verdict.obligation) == ("refuted", "nothing else changed")


def test_a_value_made_in_an_untraced_step_is_found_by_tracing_throughout(patient, tmp_path):
    text = LATE.replace("    if step >= 300:\n        h *= 2\n", "    kept = h if step <= 70 else kept\n")
    text = text.replace("(h - x)", "(h - x + (kept if step >= 140 else 0))").replace("304", "142")
    run = examined(patient, tmp_path, text).observed
    assert not run.shows("slept")
    assert [(fault["kind"], fault["stacks"]["made"][0][1]) for fault in run.faults] == [
        ("spent", text.splitlines().index("    h = net(x).tanh()") + 1)
    ]


def test_a_silent_fault_before_a_late_crash_has_the_whole_run_traced(patient, tmp_path):
    text = LATE.replace("    opt.zero_grad()\n", "    x.data.mul_(2)\n    opt.zero_grad()\n")
    examination = examined(patient, tmp_path, text)
    assert examination.base.setup.window == 0
    assert len(examination.observed.records["main"]["steps"]) == 304


def test_a_loop_that_builds_a_graph_is_traced_throughout(runner, tmp_path):
    text = PRELUDE + (
        "w = torch.ones(3, requires_grad=True)\n"
        "h = torch.zeros(400, 3)\n"
        "for i in range(1, 400):\n"
        "    h[i] = w * h[i - 1].clone() + 0.1\n"
        "h.sum().backward()\n"
    )
    assert not observed(runner, tmp_path, text).shows("slept")


def test_a_backward_through_the_last_turn_of_an_untraced_loop_is_observed_all_the_same(runner, tmp_path):
    text = PRELUDE + ("net = mlp(3, 3)\nfor x in torch.randn(300, 3):\n    h = net(x)\nx.mul_(2)\nh.sum().backward()\n")
    assert [fault["kind"] for fault in observed(runner, tmp_path, text).faults] == ["overwritten"]


@pytest.mark.parametrize("context", ["torch.device('cpu')", "torch.autograd.graph.save_on_cpu()"])
def test_tracing_resumes_around_the_programs_own_modes_and_hooks(runner, tmp_path, context):
    text = PRELUDE + (
        "net = mlp(3, 3)\n"
        "for step, x in enumerate(torch.randn(400, 3)):\n"
        f"    with torch.no_grad(), {context}:\n"
        "        h = net(x)\n"
        "        if step == 399:\n"
        "            print(h)\n"
        "h = net(x)\n"
        "x.mul_(2)\n"
        "h.sum().backward()\n"
    )
    run = observed(runner, tmp_path, text)
    assert run.shows("slept")
    assert [fault["facts"]["writer"] for fault in run.faults] == ["mul_"]


def test_until_failure_goes_past_the_horizon_to_the_crash(tmp_path):
    write(tmp_path, {"main.py": LATE})
    assert "no fault in 50 steps" in safegrad("fix", ".", "--seconds", "0", cwd=tmp_path).stdout
    result = safegrad("fix", ".", "--seconds", "0", "--until-failure", cwd=tmp_path)
    assert result.returncode == 0, result.stdout
    assert (tmp_path / "main.py").read_text() != LATE


def test_a_candidate_stops_at_its_first_difference(patient, tmp_path):
    examination = examined(patient, tmp_path, LATE)
    path = tmp_path / "main.py"
    wrong = LATE_FIXED.replace("loss.backward()", "(loss * (1 + (step > 4))).backward()")
    patched = {path: type(examination.sources[path])(path, wrong)}
    run = examination.base.of(patched).following(examination.observed).run
    assert (run.shows("parted"), run.iterations) == (True, 5)
