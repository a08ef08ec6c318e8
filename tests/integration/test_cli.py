"""The commands, their flags, their streams and their exit codes."""

import os
import re
import signal
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import pytest
from harness import contents, python, safegrad, write
from surface import CARRYING, CHOICE, FAULTY, MENDED, cli, commit_all, git_apply

from safegrad.faults.registry import RULES

WRONG = FAULTY.replace("loss = (w * x).sum()\nx.add_(1)", "x.add_(1)\nloss = (w * x).sum()")


@pytest.fixture
def project(tmp_path):
    return write(tmp_path, {"train.py": FAULTY})


def test_fix_repairs_a_crash_and_a_second_fix_finds_nothing(project, runner):
    done = safegrad("fix", ".", cwd=project)
    assert done.returncode == 0
    assert done.stderr.startswith("running `python train.py`\n")
    lines = done.stdout.splitlines()
    assert lines[0] == "SG101 train.py:5:13  `x` is overwritten before backward reads it"
    assert [line.split()[:2] for line in lines[1:4]] == [
        ["saved", "train.py:5"],
        ["written", "train.py:6"],
        ["read", "train.py:7"],
    ]
    assert lines[-2].startswith("verified on ") and lines[-1] == "changed train.py"
    again = cli("fix", ".", cwd=project, runner=runner)
    assert again.returncode == 0 and again.stdout.startswith("no fault in 1 step")
    assert contents(project) == {"train.py": MENDED.encode()}


@pytest.mark.parametrize("flag", ["--diff", "--dry-run"])
def test_a_diff_writes_nothing_and_goes_into_git_apply(flag, project, runner):
    done = cli("fix", flag, "train.py", cwd=project, runner=runner)
    assert (done.returncode, contents(project)) == (1, {"train.py": FAULTY.encode()})
    assert done.stdout.startswith("--- a/train.py\n") and "\nverified on cpu" in done.stderr
    git_apply(done.stdout, project)
    assert contents(project) == {"train.py": MENDED.encode()}
    again = cli("fix", flag, "train.py", cwd=project, runner=runner)
    assert (again.returncode, again.stdout) == (0, "")


def test_a_diff_made_below_a_repositorys_top_applies_there(tmp_path):
    commit_all(write(tmp_path, {"a/b/train.py": FAULTY}))
    git_apply(cli("fix", "--diff", "--no-verify", "b", cwd=tmp_path / "a").stdout, tmp_path / "a")
    assert (tmp_path / "a/b/train.py").read_text() == MENDED


def test_a_diff_of_paths_outside_the_current_folder_says_where_it_applies(tmp_path):
    write(tmp_path, {"a/one.py": FAULTY, "b/two.py": FAULTY, "here/notes": ""})
    done = cli("fix", "--diff", "--no-verify", "../a", "../b/two.py", cwd=tmp_path / "here")
    assert f"the diff applies in {tmp_path}\n" in done.stderr
    git_apply(done.stdout, tmp_path)
    assert (tmp_path / "a/one.py").read_text() == (tmp_path / "b/two.py").read_text() == MENDED


def test_no_verify_runs_nothing_and_writes_only_clones(tmp_path):
    mark = f"open({str(tmp_path / 'ran')!r}, 'w')\n"
    write(tmp_path, {"a.py": FAULTY + mark, "b.py": CARRYING + mark})
    done = cli("fix", "--no-verify", ".", cwd=tmp_path)
    assert done.returncode == 1 and done.stderr == ""
    assert "\nunverified: nothing was run\n--unsafe-fixes also" in done.stdout
    assert contents(tmp_path) == {"a.py": (MENDED + mark).encode(), "b.py": (CARRYING + mark).encode()}


def test_unsafe_fixes_writes_the_rest_and_calls_it_unverified(tmp_path):
    done = cli("fix", "--no-verify", "--unsafe-fixes", ".", cwd=write(tmp_path, {"train.py": CARRYING}))
    assert done.returncode == 0 and "\nunverified: " in done.stdout and "\nverified" not in done.stdout
    patched = (tmp_path / "train.py").read_text()
    assert ".detach()" in patched
    exec(patched, {})


def test_an_unverified_patch_that_trades_one_fault_for_another_is_passed_over(tmp_path):
    # The first candidate, a plain detach, would leave the loss without a graph.
    write(
        tmp_path,
        {
            "train.py": CARRYING.replace("torch.ones(3)", "net(torch.ones(3))").replace(
                "h = net(h + torch.randn(3)).tanh()", ""
            )
        },
    )
    assert "SG20" in cli("check", ".", cwd=tmp_path).stdout
    assert cli("fix", "--no-verify", "--unsafe-fixes", ".", cwd=tmp_path).returncode == 0
    assert cli("check", ".", cwd=tmp_path).returncode == 0
    exec((tmp_path / "train.py").read_text(), {})


def test_no_verify_clones_each_read_of_one_line(tmp_path):
    write(tmp_path, {"train.py": FAULTY.replace("w * x", "w * x + w * x + w.exp() * x[0]")})
    assert cli("fix", "--no-verify", ".", cwd=tmp_path).returncode == 0
    assert (tmp_path / "train.py").read_text().count(".clone()") == 3
    exec((tmp_path / "train.py").read_text(), {})


def test_prefer_takes_the_larger_of_two_patches(tmp_path, runner):
    write(tmp_path, {"train.py": CHOICE})
    done = cli("fix", "--prefer", "snapshot", ".", cwd=tmp_path, runner=runner)
    assert done.returncode == 0
    assert "as you chose: take gradients at the values that the forward saw" in done.stdout
    patched = (tmp_path / "train.py").read_text()
    assert patched.index("actor_loss.backward(") < patched.index("critic_opt.step()")


def test_the_command_after_the_dashes_is_the_only_one_run(tmp_path, runner):
    check = "import sys\nassert sys.argv[1:] == ['--diff', '--', 'a b']\n"
    write(tmp_path, {"train.py": check + FAULTY, "other.py": MENDED})
    done = cli("fix", ".", "--", "python", "train.py", "--diff", "--", "a b", cwd=tmp_path, runner=runner)
    assert done.returncode == 0 and "other.py" not in done.stderr
    assert (tmp_path / "train.py").read_text() == check + MENDED


def test_python_and_steps_reach_the_runs(tmp_path):
    wrapper = write(tmp_path, {"my python": f'#!/bin/sh\nWRAPPED=1 exec "{sys.executable}" "$@"\n'}) / "my python"
    wrapper.chmod(0o755)
    endless = CARRYING.replace("for _ in range(5)", "while True").replace("net(h +", "net(h.detach() +")
    write(tmp_path, {"a.py": "import os\nos.environ['WRAPPED']\n" + endless})
    done = cli("fix", ".", "--python", "./my python", "--steps", "2", cwd=tmp_path)
    assert done.returncode == 0 and "no fault in 2 steps of `python a.py`" in done.stdout


def test_a_timeout_changes_nothing(tmp_path):
    before = contents(write(tmp_path, {"a.py": "import time\ntime.sleep(999)\n" + FAULTY}))
    done = cli("fix", ".", "--timeout", "0.5", cwd=tmp_path)
    assert "`python a.py` did not finish in 0.5 seconds" in done.stdout and "--timeout" in done.stdout
    assert (done.returncode, contents(tmp_path)) == (1, before)


def test_cuda_without_a_gpu_is_an_error(project):
    done = safegrad("fix", ".", "--device", "cuda", cwd=project, env={**os.environ, "CUDA_VISIBLE_DEVICES": ""})
    assert (done.returncode, done.stdout) == (2, "")
    assert "--device cuda" in done.stderr and "no CUDA device" in done.stderr
    assert contents(project) == {"train.py": FAULTY.encode()}


def test_an_interpreter_without_torch_is_an_error(project, tmp_path_factory):
    bare = tmp_path_factory.mktemp("bare")
    python("-m", "venv", "--without-pip", bare, cwd=bare, check=True)
    done = cli("fix", ".", "--python", bare / "bin" / "python", cwd=project)
    assert done.returncode == 2 and "torch" in done.stderr and "--python" in done.stderr


def test_a_program_that_fails_for_another_reason_is_reported_as_that(tmp_path, runner):
    before = contents(write(tmp_path, {"train.py": "open('data.csv')\n" + FAULTY}))
    done = cli("fix", ".", cwd=tmp_path, runner=runner)
    assert (done.returncode, contents(tmp_path)) == (1, before)
    assert "train.py:1 with FileNotFoundError" in done.stdout and "not an autograd fault" in done.stdout


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("fix missing.py", "missing.py: no such file or folder"),
        ("check train.py missing", "missing: no such file or folder"),
        (f"fix {'n' * 300}", "no such file or folder"),
        ("fix broken.py", "broken.py:2: syntax error"),
        ("fix notes.txt", "notes.txt: not a Python file"),
        ("fix train.py --python nowhere/python", "no such Python interpreter"),
        ("fix train.py --device tpu", "expected one of auto, cuda, cpu"),
        ("fix train.py --timeout 0", "`timeout` cannot be 0"),
        ("fix train.py --timeout nan", "timeout"),
        ("fix train.py --steps many", "--steps"),
        ("fix train.py --interactive", "needs a terminal"),
        ("fix train.py --frobnicate", "--frobnicate"),
        ("fix", "Missing argument"),
        ("check", "Missing argument"),
        ("check . -- python train.py", "takes no command"),
        ("verify train.py", "give OLD and NEW"),
        ("verify train.py train.py --against HEAD", "give OLD and NEW"),
        ("verify train.py train.py python", "after `--`"),
        ("verify train.py broken.py", "broken.py:2: syntax error"),
        ("verify train.py missing.py", "missing.py: no such file"),
        ("verify train.py .", "two files or two folders"),
        ("rule SG999", "no rule SG999"),
        ("init emacs", "emacs"),
    ],
)
def test_bad_usage_gets_a_plain_message_and_exit_2(arguments, message, project):
    before = contents(write(project, {"broken.py": "x = 1\ndef (\n", "notes.txt": ""}))
    done = cli(*arguments.split(), cwd=project)
    assert (done.returncode, done.stdout, contents(project)) == (2, "", before)
    assert message in done.stderr


def test_a_command_that_does_not_exist_is_named(project, runner):
    done = cli("fix", ".", "--", "pyhton", "train.py", cwd=project, runner=runner)
    assert done.returncode == 2 and "pyhton: command not found" in done.stderr


def test_an_internal_error_exits_2(project):
    start = "import safegrad.repair.api as api; api.check = None; import safegrad.__main__"
    done = python("-c", start, "check", ".", cwd=project)
    assert done.returncode == 2 and done.stderr.endswith("safegrad itself failed, which is a bug\n")


@pytest.mark.parametrize(
    ("new", "code", "verdict"), [(MENDED, 0, "verified"), (WRONG, 1, "refuted"), (FAULTY, 1, "refuted")]
)
@pytest.mark.parametrize("paths", [("old", "new"), ("old/train.py", "new/train.py")], ids=["folders", "files"])
def test_verify_judges_a_patch_and_changes_nothing(paths, new, code, verdict, tmp_path, runner):
    before = contents(write(tmp_path, {"old/train.py": FAULTY, "new/train.py": new}))
    done = cli("verify", *paths, cwd=tmp_path, runner=runner)
    assert (done.returncode, contents(tmp_path)) == (code, before)
    assert f"\n{verdict} on cpu: " in done.stdout


def test_verify_against_git_runs_the_old_text_in_place_of_the_file(tmp_path, runner):
    commit_all(write(tmp_path, {"src/train.py": FAULTY}))
    write(tmp_path, {"src/train.py": WRONG})
    # With a runner of its own, which has to know that the file on disk is the new one.
    done = safegrad("verify", "--against", "HEAD", "src", cwd=tmp_path)
    assert done.returncode == 1 and "\nrefuted on " in done.stdout
    write(tmp_path, {"src/train.py": MENDED})
    done = cli("verify", "--against", "HEAD", "src/train.py", cwd=tmp_path, runner=runner)
    assert done.returncode == 0 and "\nverified on cpu" in done.stdout
    done = cli("verify", "--against", "no-such-branch", "src", cwd=tmp_path)
    assert done.returncode == 2 and "git cannot read" in done.stderr


def test_rule_lists_and_explains(tmp_path):
    assert cli("rule", cwd=tmp_path).stdout.splitlines() == [f"{rule.code}  {rule.name}" for rule in RULES]
    done = cli("rule", RULES[0].code.lower(), cwd=tmp_path)
    assert done.returncode == 0
    assert all(text in done.stdout for text in (RULES[0].explanation, RULES[0].before, RULES[0].after))


@pytest.mark.parametrize(
    ("command", "flags"),
    [
        ("check", "select ignore exclude force-exclude output-format"),
        (
            "verify",
            "against from prefer python device steps seconds until-failure timeout exclude allow-network"
            " allow-unconfined output-format",
        ),
        ("compare", "without output-format html python device steps timeout exclude allow-network allow-unconfined"),
        (
            "fix",
            "diff from interactive no-verify unsafe-fixes prefer python device steps seconds until-failure timeout"
            " select ignore exclude force-exclude output-format allow-network allow-unconfined",
        ),
    ],
)
def test_each_command_lists_its_own_flags(command, flags, tmp_path):
    listed = re.findall(r"^  --([\w-]+)", cli(command, "--help", cwd=tmp_path).stdout, re.MULTILINE)
    assert sorted(listed) == sorted([*flags.split(), "verbose", "help"])


def test_the_script_and_the_module_give_the_version(tmp_path):
    script = subprocess.run([Path(sys.executable).with_name("safegrad"), "--version"], capture_output=True, text=True)
    assert script.stdout == safegrad("--version", cwd=tmp_path).stdout == f"safegrad {version('safegrad')}\n"


@pytest.mark.parametrize(
    ("flags", "spared"),
    [
        ((), {"pathspec"}),
        (("--output-format", "json"), {"pathspec"}),
        (("--force-exclude",), set()),
        (("--select", "SG1"), {"pathspec"}),
    ],
)
def test_checking_a_file_imports_nothing_slow(flags, spared, project):
    done = python("-X", "importtime", "-m", "safegrad", "check", "train.py", *flags, cwd=project)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert done.returncode == 1 and "safegrad.cli.app" in imported
    assert not imported & {"torch", "libcst", "rich", "logging", *spared}


@pytest.mark.parametrize("flags", [(), ("--output-format", "json"), ("--output-format=concise", "--force-exclude")])
def test_check_gives_the_same_when_the_rule_is_selected(flags, project):
    every, one = (cli("check", ".", *flags, *more, cwd=project) for more in ((), ("--select", "SG1")))
    assert every.returncode == one.returncode == 1 and every.stdout == one.stdout != ""


@pytest.mark.parametrize("flags", [(), ("--output-format", "json")])
def test_a_closed_pipe_ends_it_quietly(flags, project):
    reader, writer = os.pipe()
    os.close(reader)
    command = [sys.executable, "-m", "safegrad", "check", ".", *flags]
    done = subprocess.run(command, cwd=project, stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert (done.returncode, done.stderr) == (1, b"")


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM], ids=["interrupt", "terminate"])
def test_a_signal_leaves_no_change_and_no_scratch_folder(number, tmp_path):
    before = contents(write(tmp_path, {"project/train.py": "import time\ntime.sleep(999)\n" + FAULTY}))
    (tmp_path / "tmp").mkdir()
    with subprocess.Popen(
        [sys.executable, "-m", "safegrad", "fix", "project"],
        cwd=tmp_path,
        env={**os.environ, "TMPDIR": str(tmp_path / "tmp")},
        stderr=subprocess.PIPE,
        text=True,
    ) as process:
        assert process.stderr.readline().startswith("running")
        assert list(tmp_path.glob("tmp/safegrad-*"))
        process.send_signal(number)
        assert "Traceback" not in process.communicate(timeout=300)[1]
    assert (process.returncode, contents(tmp_path)) == (128 + number, before)
    assert not list(tmp_path.glob("tmp/safegrad-*"))
