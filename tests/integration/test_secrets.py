"""Tokens and passwords stay out of the formats that CI publishes."""

import json
import shlex
from urllib.parse import quote

import pytest
from harness import write
from surface import FAULTY, MENDED, cli

from safegrad.cli.output.machine import FORMATS, formatted
from safegrad.cli.output.secrets import Secrets
from safegrad.repair.report import Report, Result
from safegrad.source.discovery import load

# Each part is made up, and would show if it got through. The rest is what the formats and the shell escape.
AWKWARD = "QZXA'QZXB\"{QZXC}% \\éQZXD"
COMMANDS = [
    "train --hf-token {}",
    "train --hf_token={}",
    "train --apiKey {}",
    "train -password {}",
    "train +logger.wandb.api_key={}",
    "train --set=db.password={}",
    "train --opts HUB.TOKEN {}",
    "env PGPASSWORD={} train",
    "env AWS_SECRET_ACCESS_KEY={} train",
    "wandb login {}",
]
INSIDE_WORDS = [
    "postgres://me:QZXA%40QZXB@db/runs",
    "--repo=https://QZXAQZXBQZXCQZXD@example.invalid/a.git",
    "data.url=https://example.invalid/a?v=1&X-Amz-Signature=QZXA&b=2",
    '{"hub": {"token": "QZXA QZXB"}}',
    "logger={project:a,api_key:QZXA}",
    "Authorization: Bearer QZXAQZXB",
    "hf_QZXAQZXBQZXCQZXDQZXEQZXF",
]


def reports(command, *echoes, environment=None):
    failed = Result("failed", f"`{shlex.join(command)}` fails with ValueError", details=echoes)
    secrets = Secrets(command, environment or {}, {})
    return [formatted(Report((failed,), {}, {}), name, secrets) for name in FORMATS]


@pytest.mark.parametrize("secret", ["QZXA", AWKWARD])
@pytest.mark.parametrize("shells", [0, 1, 2])
@pytest.mark.parametrize("template", COMMANDS)
def test_neither_the_command_nor_an_echo_shows_it(template, shells, secret):
    command = [word.replace("{}", secret) for word in template.split()]
    for _ in range(shells):
        command = ["sh", "-c", f"cd src&&{shlex.join(command)};echo done"]
    for report in reports(command, f"bad: {secret}", repr(secret), json.dumps(secret), quote(secret)):
        assert "QZX" not in report and "fails with ValueError" in report


@pytest.mark.parametrize("word", INSIDE_WORDS)
def test_a_secret_inside_a_word_is_found(word):
    for report in reports(["train", word], f"cannot use {word!r}"):
        assert "QZX" not in report and "cannot use" in report


def test_so_is_one_that_is_short_cut_off_from_the_environment_or_a_childs():
    command = ["train", "db.pass=QZX", "--token", "QZXA" * 20]
    echoes = ("QZXA" * 4 + " ...", "no access for QZXE", "`upload --password QZXF` loads torch")
    for report in reports(command, *echoes, environment={"HF_TOKEN": "QZXE"}):
        assert "QZX" not in report


def test_what_only_resembles_a_secret_stays(tmp_path):
    sources, _ = load([write(tmp_path, {"train.py": FAULTY})])
    plain = "train.py --tokenizer gpt2 --max-tokens 4096 --use-auth-token --epochs 1000 --monkey wrench"
    command = [*plain.split(), "--sort-key", "loss", "--split-key=train", "--pad-token", "<pad>"]
    secrets = Secrets(command, {"PWD": "/somewhere"}, sources)
    for text in (plain, "`loss = pad(x)` in /somewhere", str(tmp_path / "train.py")):
        assert secrets.hide(text) == text


@pytest.mark.parametrize("name", FORMATS)
def test_a_program_that_echoes_the_token_of_the_run_setting(name, runner, tmp_path):
    files = {
        "pyproject.toml": '[tool.safegrad]\nrun = "python train.py --hub-token QZXA"\n',
        "train.py": "import sys\nraise PermissionError(sys.argv[2] + ' has expired')\n" + MENDED,
    }
    done = cli("fix", ".", "--output-format", name, cwd=write(tmp_path, files), runner=runner)
    assert (done.returncode, "QZX" in done.stdout, "*** has expired" in done.stdout) == (1, False, True)


def test_edits_that_would_hold_it_are_left_out(tmp_path):
    write(tmp_path, {"train.py": FAULTY.replace(".sum()", ".sum()  # QZXA")})
    done = cli("fix", "--no-verify", ".", "--output-format", "json", "--", "train", "--token", "QZXA", cwd=tmp_path)
    [found] = json.loads(done.stdout)
    assert (found["fix"]["edits"], "QZX" in done.stdout) == ([], False)
    assert "x.clone()).sum()  # QZXA" in (tmp_path / "train.py").read_text()
