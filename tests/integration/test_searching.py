"""The search is short, says what it knows early, and is not blocked by a failure that every version has."""

from harness import CRASHING, FIXED, PRELUDE, ROOT, judge_of, write

import safegrad
from safegrad.repair.search.project import repair_programs
from safegrad.repair.settings import Settings
from safegrad.source.discovery import load
from safegrad.verification.running.runs import Program


def repaired(runner, folder, files, command=("python", "main.py"), chosen=None):
    """The results, and what was said on the way."""
    said = []
    sources, _ = load([write(folder, files)])
    outcomes = repair_programs(runner, [Program(command, folder)], sources, Settings(chosen=chosen), said.append)
    return [result for _, result in outcomes], said


def test_the_finding_is_told_before_the_first_candidate_and_both_name_their_place(runner, tmp_path):
    before = runner.count
    _, (running, found, trying) = repaired(runner, tmp_path, {"main.py": CRASHING})
    line = CRASHING.splitlines().index("    loss = net(x).square().mean()") + 1
    assert running.startswith("running")
    assert found.startswith(f"found SG101 {tmp_path}/main.py:{line} ")
    assert trying.startswith(f"trying: clone the read at {tmp_path}/main.py:{line}")
    # The plain run, one for each of the write's two readings, and the patched program with the probe and without.
    assert runner.count - before == 5


def test_twenty_faulty_places_take_one_candidate(runner, tmp_path):
    sites = "".join(f"    h = h.tanh()\n    h *= 1.{number}\n" for number in range(1, 21))
    text = PRELUDE + f"net = mlp(3, 3)\nfor x in torch.randn(2, 3):\n    h = net(x)\n{sites}    h.sum().backward()\n"
    [result], said = repaired(runner, tmp_path, {"main.py": text})
    assert (result.status, len(result.findings)) == ("verified", 20)
    assert sum(line.startswith("trying") for line in said) == 1


def test_three_reads_of_one_recurrence_take_one_candidate(runner, tmp_path):
    text = PRELUDE + (
        "w, h = torch.ones(3, requires_grad=True), torch.ones(8)\n"
        "for i in range(3, 8):\n"
        "    h[i] = w[0] * h[i - 1] + w[1] * h[i - 2] + w[2] * h[i - 3]\n"
        "h.sum().backward()\n"
    )
    [result], said = repaired(runner, tmp_path, {"main.py": text})
    assert (result.status, result.after[tmp_path / "main.py"].text.count(".clone()")) == ("verified", 3)
    assert sum(line.startswith("trying") for line in said) == 1


def test_a_broken_last_line_is_named_and_does_not_block_the_patch(tmp_path):
    report = safegrad.fix(write(tmp_path, {"main.py": CRASHING + "plot(losses)\n"}))
    patch, failure = report.results
    assert ((tmp_path / "main.py").read_text(), report.exit_code) == (FIXED + "plot(losses)\n", 1)
    assert (patch.status, failure.status) == ("verified", "failed")
    assert "still fails at main.py" in failure.summary
    assert "NameError" in failure.summary


def test_red_tests_before_and_after_do_not_block_the_patch(runner, tmp_path):
    training = CRASHING.removeprefix(PRELUDE).replace("\n", "\n    ")
    text = f"{PRELUDE}def test_a():\n    assert 1 == 2\n\ndef test_b():\n    {training}\ndef test_c():\n    1 / 0\n"
    command = ("python", "-m", "pytest", "-q", "-p", "no:cacheprovider", "test_main.py")
    [result], _ = repaired(runner, tmp_path, {"test_main.py": text}, command)
    assert result.status == "verified"


def test_a_failure_that_the_patch_adds_or_moves_is_not_excused(runner, tmp_path):
    judge = judge_of(runner, tmp_path, CRASHING + "plot(losses)\n")
    assert judge(FIXED + "plot(losses)\n").status == "verified"
    assert judge(FIXED + "draw(losses)\n").status == "refuted"
    assert not judge(FIXED.replace("    opt.step()\n", "    opt.step()\n    plot(losses)\n")).is_accepted


def test_a_failure_in_code_that_trains_still_blocks_the_patch(runner, tmp_path):
    text = PRELUDE + (
        "cell = nn.RNNCell(3, 3)\n"
        "opt = sgd(cell)\n"
        "h = None\n"
        "for x in torch.randn(22, 3).split(4):\n"
        "    h = cell(x, h)\n"
        "    opt.zero_grad()\n"
        "    h.sum().backward()\n"
        "    opt.step()\n"
    )
    [result], _ = repaired(runner, tmp_path, {"main.py": text})
    assert (result.status, result.after) == ("not fixed", {})


def test_an_actor_critic_repeats_no_edit_and_takes_back_no_half_of_a_move(runner, tmp_path):
    text = (ROOT / "bench" / "programs" / "actor_critic.py").read_text().replace("256", "8")
    [result], said = repaired(runner, tmp_path, {"main.py": text}, ("python", "main.py", "64", "4"), "replay,cut")
    tried = [line for line in said if line.startswith("trying")]
    assert (result.status, len(result.findings)) == ("choice", 2)
    assert sum("take back" in line for line in tried) == 1
    assert len(tried) <= 6, tried
