"""`--verbose`, and the logger behind it."""

import logging

import pytest
from harness import write
from surface import CARRYING, FAULTY, MENDED, TWO_READINGS, cli, share

import safegrad
from safegrad.cli.output.verbose import log_shown

LOGGER = logging.getLogger("safegrad")
CHANGE = "   at train.py:5\n   - loss = (w * x).sum()\n   + loss = (w * x.clone()).sum()\n"


def test_fix_shows_each_candidate_with_its_diff_and_verdict_and_only_when_asked(tmp_path, runner):
    write(tmp_path, {"train.py": FAULTY})
    logger_before = (list(LOGGER.handlers), LOGGER.level)
    verbose = cli("fix", "--diff", "--verbose", ".", cwd=tmp_path, runner=runner)
    quiet = cli("fix", "--diff", ".", cwd=tmp_path, runner=runner)
    assert (verbose.returncode, verbose.stdout) == (quiet.returncode, quiet.stdout)

    title = "clone the read"
    assert "`python train.py` (plain run; " in verbose.stderr and "\nRuntimeError: one of the" in verbose.stderr
    assert "\nreading snapshot: " in verbose.stderr
    assert f"\ncandidate: {title}\n{CHANGE}" in verbose.stderr
    assert f"\noutcome of '{title}': verified on cpu" in verbose.stderr
    assert not any(word in quiet.stderr for word in ("reading", "candidate", "outcome"))
    assert (LOGGER.handlers, LOGGER.level) == logger_before


def test_a_part_of_a_patch_is_shown_with_why_it_is_not_enough(tmp_path, runner):
    # Its two cures overlap, so they cannot be tried together.
    text = "import torch\n\nh = 2 * torch.ones(2, requires_grad=True)\nh[0] **= h[1]\nh.sum().backward()\n"
    done = cli("fix", "--verbose", ".", cwd=write(tmp_path, {"train.py": text}), runner=runner)
    assert "': refuted on cpu: a fault remains" in done.stderr and "': kept for now" in done.stderr


def test_a_reading_is_shown_with_its_doubts(tmp_path, runner):
    write(tmp_path, {"train.py": TWO_READINGS.replace("- old)", "- old / 2)")})
    done = cli("fix", "--verbose", ".", cwd=tmp_path, runner=runner)
    assert "\nreading cut: " in done.stderr and "\nreading replay: " in done.stderr
    assert "\n   doubt: " in done.stderr


def test_verify_shows_the_readings(tmp_path, runner):
    write(tmp_path, {"old.py": FAULTY, "new.py": MENDED})
    done = cli("verify", "--verbose", "old.py", "new.py", cwd=tmp_path, runner=runner)
    assert done.returncode == 0 and "\nreading snapshot: " in done.stderr


@pytest.mark.parametrize(
    ("program", "outcome"),
    [(FAULTY, "unverified: its finding goes away"), (CARRYING, "not tried: it needs --unsafe-fixes")],
    ids=["clone", "detach"],
)
def test_a_static_candidate_is_shown_too(program, outcome, tmp_path):
    done = cli("fix", "--no-verify", "--verbose", ".", cwd=write(tmp_path, {"train.py": program}))
    assert done.stderr.startswith("candidate: ") and f"': {outcome}\n" in done.stderr


def test_check_takes_the_flag_and_reports_the_same(tmp_path):
    write(tmp_path, {"train.py": FAULTY})
    assert cli("check", "--verbose", ".", cwd=tmp_path).stdout == cli("check", ".", cwd=tmp_path).stdout != ""


def test_a_record_is_escaped_line_by_line_and_shows_its_exception(capsys):
    with log_shown():
        LOGGER.debug("%s", "one\x1b[2J\n\ttwo\x0cstill two\n")
        LOGGER.debug("it crashed", exc_info=ValueError("bad\rvalue"))
    assert capsys.readouterr() == ("", "one\\x1b[2J\n\ttwo\\x0cstill two\nit crashed\nValueError: bad\\rvalue\n")


def test_the_api_logs_the_same(tmp_path, runner, monkeypatch, caplog):
    share(runner, monkeypatch)
    monkeypatch.chdir(write(tmp_path, {"train.py": FAULTY}))
    with caplog.at_level(logging.DEBUG, logger="safegrad"):
        safegrad.fix(".", write=False)
    assert CHANGE in caplog.text
    assert {record.levelno for record in caplog.records} == {logging.DEBUG}
