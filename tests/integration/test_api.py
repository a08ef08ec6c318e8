"""`safegrad.check`, `safegrad.fix` and `safegrad.verify`."""

import re
from dataclasses import replace

import pytest
from harness import ROOT, contents, python, write
from surface import CARRYING, FAULTY, MENDED, TWO_FAULTS, cli, commit_all, git_apply, share

import safegrad
from safegrad.repair.review import reviewed


@pytest.fixture
def project(tmp_path, runner, monkeypatch):
    share(runner, monkeypatch)
    monkeypatch.chdir(tmp_path)
    return write(tmp_path, {"train.py": FAULTY})


class Answers:
    def __init__(self, *answers):
        self.answers, self.parts = list(answers), []

    def accepts(self, part):
        self.parts.append(part)
        return self.answers.pop(0)


def test_check_takes_a_name_a_path_or_several(project, capsys):
    for paths in ("train.py", project, [project / "train.py", "."]):
        report = safegrad.check(paths)
        (finding,) = report.findings
        assert (finding.code, finding.span.path, finding.span.line) == ("SG101", project / "train.py", 5)
        assert (report.exit_code, report.has_patch, report.diff()) == (1, False, b"")
    assert safegrad.check(".", ignore=["SG1"]).exit_code == 0
    assert capsys.readouterr() == ("", "")


def test_fix_returns_what_the_command_prints(project, runner, capsys):
    messages = []
    report = safegrad.fix(".", write=False, progress=messages.append)
    (result,) = report.results
    assert (result.status, result.verdict.device, result.verdict.reference) == ("verified", "cpu", "snapshot")
    assert report.patched[project / "train.py"].text == MENDED and not report.written
    assert capsys.readouterr() == ("", "")
    done = cli("fix", "--diff", ".", cwd=project, runner=runner)
    assert (done.returncode, done.stdout.encode()) == (report.exit_code, report.diff())
    assert messages and {*messages, result.summary} <= set(done.stderr.splitlines())


def test_fix_writes_by_default_and_verify_agrees(project):
    commit_all(project)
    report = safegrad.fix("train.py", run="python train.py")
    assert (report.exit_code, report.written, (project / "train.py").read_text()) == (0, True, MENDED)
    assert safegrad.verify("train.py", against="HEAD").results[0].status == "verified"
    write(project, {"old.py": FAULTY, "wrong.py": FAULTY.replace("w * x", "w * 2")})
    assert [safegrad.verify("old.py", new).exit_code for new in ("train.py", "wrong.py")] == [0, 1]


def test_a_diff_can_be_made_for_another_folder(project):
    git_apply(safegrad.fix(".", write=False, verify=False).diff(project.parent), project.parent)
    assert contents(project) == {"train.py": MENDED.encode()}


def test_a_file_saved_during_the_run_is_not_overwritten(project):
    def edit(message):
        if message.startswith("trying"):
            write(project, {"train.py": FAULTY + "# newer\n"})

    with pytest.raises(safegrad.InputError, match="changed while safegrad ran"):
        safegrad.fix(".", progress=edit)
    assert (project / "train.py").read_text() == FAULTY + "# newer\n"


def saving(folder, *versions):
    """A `progress` that saves each version in turn as the first run starts."""
    pending = list(versions)

    def save(_message):
        while pending:
            write(folder, pending.pop(0))

    return save


@pytest.mark.parametrize("texts", [[MENDED], ["def ("], [MENDED, FAULTY]], ids=["mended", "broken", "taken back"])
def test_there_is_no_verdict_on_a_file_that_was_saved_during_the_run(texts, project):
    with pytest.raises(safegrad.InputError, match="train.py changed while safegrad ran"):
        safegrad.fix(".", write=False, progress=saving(project, *({"train.py": text} for text in texts)))


@pytest.mark.parametrize("name", ["train.py", "new.py"])
def test_verify_has_no_verdict_if_either_version_was_saved(name, project):
    write(project, {"new.py": MENDED})
    with pytest.raises(safegrad.InputError, match=f"{name} changed while safegrad ran"):
        safegrad.verify("train.py", "new.py", progress=saving(project, {name: MENDED + "# newer\n"}))


def test_a_saved_module_stops_the_patch_only_if_the_program_loads_it(project):
    write(project, {"train.py": "import used\n" + FAULTY, "used.py": "a = 1\n", "unused.py": "a = 1\n"})
    with pytest.raises(safegrad.InputError, match="used.py changed while safegrad ran"):
        safegrad.fix(".", progress=saving(project, {"used.py": "a = 22\n"}))
    assert (project / "train.py").read_text().endswith(FAULTY)
    assert safegrad.fix(".", progress=saving(project, {"unused.py": "a = 22\n"})).exit_code == 0
    assert (project / "train.py").read_text().endswith(MENDED)


@pytest.mark.parametrize(("answer", "status"), [(True, "verified"), (False, "not fixed")])
def test_a_reviewer_sees_every_finding_once(answer, status, project):
    reviewer = Answers(answer, answer)
    report = safegrad.fix(write(project, {"train.py": TWO_FAULTS}), reviewer=reviewer)
    assert sorted(finding.span.line for part in reviewer.parts for finding in part.findings) == [5, 7]
    assert report.results[0].status == status
    assert (project / "train.py").read_text().count(".clone()") == 2 * answer


@pytest.mark.parametrize("status", ["verified", "unverified", "refuted"])
def test_a_subset_is_kept_only_on_a_verdict_of_its_own(status, project):
    path = write(project, {"train.py": TWO_FAULTS}) / "train.py"
    (whole,) = safegrad.fix(path, write=False).results
    first = {path: replace(whole.before[path], text=TWO_FAULTS.replace("w * a", "w * a.clone()"))}
    judged = []

    def judge(sources):
        judged.append(sources)
        return safegrad.Verdict(status, "cpu", "the subset's own")

    result = reviewed(whole, [(0, first), (1, whole.after)], Answers(True, False), judge)
    assert judged == [first] and "the subset's own" in result.summary
    assert result.after == (first if status == "verified" else {})


def test_each_of_two_programs_gets_its_own_verified_patch(project):
    report = safegrad.fix(write(project, {"use.py": CARRYING}))
    assert [result.status for result in report.results] == ["verified", "verified"]
    assert contents(project) == {"train.py": MENDED.encode(), "use.py": f"{CARRYING}    h = h.detach()\n".encode()}


def test_a_second_programs_failure_does_not_undo_the_firsts_patch(project):
    report = safegrad.fix(write(project, {"use.py": "open('data')\n" + CARRYING}))
    assert [result.status for result in report.results][:2] == ["verified", "failed"]
    assert (report.exit_code, (project / "train.py").read_text()) == (1, MENDED)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: safegrad.check([]), "no path"),
        (lambda: safegrad.check("missing"), "no such file"),
        (lambda: safegrad.check(".", selct=["SG1"]), "`selct` is not a setting"),
        (lambda: safegrad.fix(".", select="SG101"), "expected a list"),
        (lambda: safegrad.verify("train.py"), "give OLD and NEW"),
    ],
)
def test_bad_arguments_raise_input_error(call, message, project):
    with pytest.raises(safegrad.InputError, match=message):
        call()


def test_an_unreadable_file_is_a_problem_and_not_an_exception(project):
    report = safegrad.check(write(project, {"bad.py": "def ("}))
    assert (report.problems, len(report.findings), report.exit_code) == (
        ("bad.py:1: syntax error: invalid syntax",),
        1,
        2,
    )


def test_every_public_name_exists_and_the_import_loads_none(tmp_path):
    assert [getattr(safegrad, name).__name__ for name in dir(safegrad)] == sorted(safegrad.__all__)
    assert not hasattr(safegrad, "missing")
    done = python("-c", "import safegrad, sys; print([m for m in sys.modules if 'safegrad.' in m])", cwd=tmp_path)
    assert done.stdout == "[]\n"


def test_the_manuals_examples_run(project, capsys):
    commit_all(project)
    examples = re.findall(r"```python\n(.*?)```", (ROOT / "docs" / "reference" / "api.md").read_text(), re.DOTALL)
    exec("\n".join(examples), {})
    assert "SG101" in capsys.readouterr().out and (project / "train.py").read_text() == MENDED
