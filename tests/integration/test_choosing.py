"""`--prefer`, the `prefer` setting and `Decider`, where a program has two readings."""

import json

import pytest
from harness import write
from surface import CHOICE, TWO_READINGS, cli, share

import safegrad

CONSTANT = TWO_READINGS.replace("old = policy(x).log_softmax(1)", "old = policy(x).log_softmax(1).detach()")


@pytest.fixture
def verify(runner, tmp_path):
    def run(old, new, *flags):
        write(tmp_path, {"old/main.py": old, "new/main.py": new})
        done = cli("verify", "old", "new", *flags, cwd=tmp_path, runner=runner)
        return done.returncode, done.stdout

    return run


def test_verify_names_the_flag_and_then_obeys_it(verify):
    code, report = verify(TWO_READINGS, CONSTANT)
    assert (code, "[not met: no rival]" in report, "--prefer cut" in report) == (1, True, True)
    code, report = verify(TWO_READINGS, CONSTANT, "--prefer", "cut")
    assert (code, "choice on cpu" in report) == (0, True)


def test_a_choice_excuses_no_other_obligation(verify):
    for patch, reading in [(CONSTANT.replace("lr=0.1", "lr=0.2"), "cut"), (CONSTANT, "replay")]:
        code, report = verify(TWO_READINGS, patch, "--prefer", reading)
        assert (code, "refuted on cpu" in report) == (1, True)


def test_verify_says_when_another_reading_holds_too(verify):
    line = "    actor_loss = -critic(actor(x)).mean()\n"
    recomputed = CHOICE.replace(line, "").replace("    actor_opt.zero_grad()", line + "    actor_opt.zero_grad()")
    code, report = verify(CHOICE, recomputed)
    assert (code, "another reading holds too, and trains differently: keep the old graph" in report) == (0, True)


@pytest.mark.parametrize("flags", [[], ["--unsafe-fixes"]])
def test_only_the_flag_chooses_a_reading(flags, runner, tmp_path):
    write(tmp_path, {"main.py": TWO_READINGS, "pyproject.toml": '[tool.safegrad]\nprefer = "cut"\n'})
    done = cli("fix", ".", "--output-format", "json", *flags, cwd=tmp_path, runner=runner)
    [finding] = json.loads(done.stdout)
    assert (done.returncode, finding["fix"], finding["verdict"]["obligation"]) == (1, None, "no rival")
    assert (tmp_path / "main.py").read_text() == TWO_READINGS


def test_a_name_that_is_no_reading_is_an_error(tmp_path):
    done = cli("fix", ".", "--prefer", "detach", cwd=write(tmp_path, {"main.py": TWO_READINGS}))
    assert (done.returncode, "expected one of" in done.stderr) == (2, True)


class Accepting:
    def choose(self, alternatives):
        return 0

    def accepts(self, part):
        return True


class Deciding(Accepting):
    def decide(self, readings):
        return [reading.verdict.reference for reading in readings].index("cut")


@pytest.mark.parametrize(("reviewer", "status"), [(Accepting(), "not fixed"), (Deciding(), "choice")])
def test_only_a_reviewer_that_can_decide_is_asked(reviewer, status, runner, tmp_path, monkeypatch):
    share(runner, monkeypatch)
    report = safegrad.fix(write(tmp_path, {"main.py": TWO_READINGS}), reviewer=reviewer)
    assert ([result.status for result in report.results], report.has_patch) == ([status], status == "choice")
