"""The five founding reports. Each is fixed and verified, and each tempting wrong patch is refused."""

import shutil
import subprocess

import pytest
from harness import ROOT, judge_of, numbers, python, repair, safegrad, write

FIXTURES = sorted(path.parent for path in (ROOT / "fixtures").glob("*/train.py"))
each_fixture = pytest.mark.parametrize("fixture", FIXTURES, ids=lambda path: path.name)
# Inductor takes over a minute for each test of `jvp_closure`, so `make test` only has `fix` verify its patch.
FOR_THE_JUDGE = [
    pytest.param(path, marks=pytest.mark.outcomes if path.name == "jvp_closure" else ()) for path in FIXTURES
]


def patched(fixture, diff, folder):
    write(folder, {"train.py": (fixture / "train.py").read_text()})
    subprocess.run(["git", "apply", str(diff)], cwd=folder, check=True)
    return (folder / "train.py").read_text()


def output(folder, script, **options):
    run = python(script, cwd=folder, **options)
    assert run.returncode == 0, run.stderr
    assert numbers(run.stdout)
    return numbers(run.stdout)


def test_there_is_a_fixture_for_each_report():
    assert len(FIXTURES) == 5


@each_fixture
def test_the_fix_prints_what_the_right_patch_prints(fixture, runner, tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    result, text = repair(runner, tmp_path / "ours", (fixture / "train.py").read_text())
    assert result.status == "verified", (result.summary, result.details)
    assert result.summary.startswith("verified on cpu")
    assert repair(runner, tmp_path / "ours", text)[0].status == "clean"
    if text != patched(fixture, fixture / "right.diff", tmp_path / "right"):
        assert output(tmp_path / "ours", "main.py") == pytest.approx(output(tmp_path / "right", "train.py"), rel=1e-5)


@pytest.mark.parametrize("fixture", FOR_THE_JUDGE, ids=lambda path: path.name)
def test_the_right_patch_is_verified_and_the_wrong_ones_are_refuted(fixture, runner, tmp_path):
    judge = judge_of(runner, tmp_path / "project", (fixture / "train.py").read_text())
    verdicts = {diff.stem: judge(patched(fixture, diff, tmp_path / diff.stem)) for diff in fixture.glob("*.diff")}
    assert verdicts.pop("right").status == "verified"
    # One that follows a reading which a default sets aside would need the user's word.
    assert all(verdict.status == "refuted" or verdict.awaits_choice for verdict in verdicts.values()), verdicts


@pytest.mark.cuda
@each_fixture
def test_on_cuda(fixture, tmp_path):
    shutil.copytree(fixture, tmp_path / "ours")
    for diff in fixture.glob("*.diff"):
        patched(fixture, diff, tmp_path / diff.stem)
        judged = safegrad("verify", "ours", diff.stem, "--device", "cuda", cwd=tmp_path)
        assert judged.returncode == (diff.stem != "right"), judged.stdout
    fixed = safegrad("fix", "ours", "--device", "cuda", cwd=tmp_path)
    assert fixed.returncode == 0
    assert "\nverified on cuda" in fixed.stdout
    assert output(tmp_path / "ours", "train.py") == pytest.approx(output(tmp_path / "right", "train.py"), rel=1e-3)
