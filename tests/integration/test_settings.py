"""`[tool.safegrad]`, the flags that override it, and `# noqa`."""

import re
from dataclasses import fields

import pytest
from harness import ROOT, contents, write
from surface import CARRYING, FAULTY, MENDED, cli, findings

from safegrad.repair.settings import READERS, Options, Settings, resolve

MAYBE = FAULTY.replace("x.add_(1)", "if input():\n    x.add_(1)")


def configured(folder, table, files=()):
    return write(folder, {"pyproject.toml": f"[tool.safegrad]\n{table}\n", **dict(files)})


@pytest.mark.parametrize(
    ("table", "flags", "codes"),
    [
        ("", "", "SG101 SG201"),
        ("", "--select SG1", "SG101"),
        ("", "--select sg101,SG201", "SG101 SG201"),
        ("", "--select SG101 --select SG901", "SG101 SG901"),
        ("", "--select ALL --ignore SG2", "SG101 SG901"),
        ("", "--select SG101 --ignore SG1", "SG101"),
        ("", "--select SG101 --ignore SG101", ""),
        ("select = ['SG2']", "", "SG201"),
        ("select = ['SG2']", "--select SG1", "SG101"),
        ("ignore = ['SG101']", "", "SG201"),
        ("ignore = ['SG101']", "--ignore SG201", ""),
        ("ignore = ['SG101']", "--select SG101", "SG101"),
    ],
)
def test_select_and_ignore_combine_as_in_ruff(table, flags, codes, tmp_path):
    configured(tmp_path, table, {"a.py": FAULTY, "b.py": CARRYING, "c.py": MAYBE})
    assert [code for _, code in findings(".", *flags.split(), cwd=tmp_path)] == codes.split()


@pytest.mark.parametrize(
    ("comment", "is_silenced"),
    [
        ("# noqa", True),
        ("#NOQA - on purpose", True),
        ("# noqa: SG101", True),
        ("# noqa:E501,SG101 why", True),
        ("# type: ignore # noqa: E501  # noqa: SG101", True),
        ("# noqa: SG102", False),
        ("# noqa: SG1011", False),
        ("# noqa: E501  # not SG101", False),
        ("# noqa: line-too-long", False),
        ("# noqable", False),
        ("; '# noqa: SG101'", False),
        ("\n# noqa: SG101", False),
    ],
)
def test_noqa_silences_the_codes_that_it_names(comment, is_silenced, tmp_path):
    write(tmp_path, {"a.py": FAULTY.replace(".sum()", f".sum()  {comment}").replace("\n", "\r\n")})
    assert findings(".", cwd=tmp_path) == ([] if is_silenced else [("a.py", "SG101")])


@pytest.mark.parametrize(("comment", "flags"), [("  # noqa: SG101", ()), ("", ("--ignore", "SG101"))])
def test_fix_leaves_a_silenced_fault_but_does_not_call_a_crash_clean(comment, flags, tmp_path, runner):
    before = contents(write(tmp_path, {"a.py": FAULTY.replace(".sum()", ".sum()" + comment)}))
    done = cli("fix", ".", *flags, cwd=tmp_path, runner=runner)
    assert (done.returncode, contents(tmp_path)) == (1, before)
    assert "ignored" in done.stdout and "SG101" not in done.stdout


@pytest.mark.parametrize(
    ("table", "arguments", "names"),
    [
        ("", ". --exclude old", "a.py src/b.py"),
        ("", ". --exclude ./old/", "a.py src/b.py src/old/d.py"),
        ("", ". --exclude {}/src", "a.py old/c.py"),
        ("", ". --exclude src/*.py,a.py --exclude c.py", "src/old/d.py"),
        ("exclude = ['src/old']", "src", "src/b.py"),
        ("exclude = ['src']", ". --exclude old", "a.py src/b.py"),
        ("exclude = ['old']", "a.py old/c.py", "a.py old/c.py"),
        ("exclude = ['old']", "a.py old/c.py --force-exclude", "a.py"),
        ("exclude = ['old']\nforce-exclude = true", "old/c.py src/old", ""),
    ],
)
def test_exclude(table, arguments, names, tmp_path):
    configured(tmp_path, table, dict.fromkeys(["a.py", "src/b.py", "old/c.py", "src/old/d.py"], FAULTY))
    found = findings(*(word.format(tmp_path) for word in arguments.split()), cwd=tmp_path)
    assert [name for name, _ in found] == names.split()


def test_the_nearest_table_above_the_path_counts_wherever_safegrad_starts(tmp_path):
    configured(tmp_path, "steps = 1\ntimeout = 1")
    configured(tmp_path / "a", "steps = 2\npython = 'env/bin/python'\nexclude = ['/b/old']")
    write(tmp_path / "a/b", {"pyproject.toml": "[tool.ruff]\n", "old/x.py": FAULTY, "y.py": FAULTY})
    settings = resolve(tmp_path / "a/b/y.py", {})
    assert (settings.steps, settings.timeout) == (2, Settings.timeout)
    assert settings.python == str(tmp_path / "a/env/bin/python")
    assert findings("..", cwd=tmp_path / "a/b/old") == [("../y.py", "SG101")]


def test_run_starts_in_the_folder_of_its_file(tmp_path, runner):
    script = "import sys\nopen(sys.argv[1]).close()\n"
    configured(tmp_path, "run = \"python src/train.py 'my data'\"", {"src/train.py": script + FAULTY, "my data": ""})
    assert cli("fix", ".", cwd=tmp_path / "src", runner=runner).returncode == 0
    assert (tmp_path / "src/train.py").read_text() == script + MENDED


def test_a_flag_turns_a_setting_off_again(tmp_path):
    configured(tmp_path, "unsafe-fixes = true\noutput-format = 'json'", {"a.py": CARRYING})
    assert "detach" in cli("fix", "--no-verify", "--diff", ".", cwd=tmp_path).stdout
    done = cli("fix", "--no-verify", ".", "--no-unsafe-fixes", "--output-format", "concise", cwd=tmp_path)
    assert done.stdout.startswith("a.py:") and (tmp_path / "a.py").read_text() == CARRYING


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ("selct = ['SG1']", "`selct` is not a setting"),
        ("unsafe_fixes = true", "`unsafe_fixes` is not a setting"),
        ("[tool.safegrad.lint]", "`lint` is not a setting"),
        ("select = 'SG101'", "`select` cannot be 'SG101': expected a list of strings"),
        ("ignore = ['E501']", "there is no rule E501"),
        ("steps = '5'", "`steps` cannot be '5'"),
        ("steps = true", "`steps` cannot be True"),
        ("timeout = inf", "`timeout` cannot be inf"),
        ("device = ['cpu']", "expected one of auto, cuda, cpu"),
        ("python = 3.11", "`python` cannot be 3.11"),
        ('run = "python \'train.py"', "No closing quotation"),
        ("steps = ", "line 2"),
    ],
)
def test_a_bad_setting_is_named_and_nothing_is_done(table, message, tmp_path):
    before = contents(configured(tmp_path, table, {"a.py": FAULTY}))
    done = cli("fix", "--no-verify", ".", cwd=tmp_path)
    assert (done.returncode, done.stdout, contents(tmp_path)) == (2, "", before)
    assert done.stderr.startswith("error: pyproject.toml: ") and message in done.stderr


def test_a_bad_pattern_is_an_error(tmp_path):
    done = cli("check", ".", "--exclude", "build\\", cwd=tmp_path)
    assert done.returncode == 2 and "`exclude` has a pattern that is not valid" in done.stderr


def test_a_file_saved_on_windows_is_read(tmp_path):
    write(tmp_path, {"pyproject.toml": "[tool.safegrad]\r\nsteps = 7\r\n".encode("utf-8-sig")})
    assert resolve(tmp_path, {}).steps == 7


def test_every_setting_is_an_argument_a_flag_and_a_row_of_the_manual(tmp_path):
    names = {key.replace("-", "_") for key in READERS}
    declared = {field.name for field in fields(Settings)} - {"origins", "chosen", "start"}
    assert names == set(Options.__annotations__) == declared
    usage = cli("fix", "--help", cwd=tmp_path).stdout
    manual = (ROOT / "docs" / "reference" / "commands.md").read_text()
    assert [key for key in READERS if f"--{key}" not in usage] == ["run"]
    assert [key for key in READERS if f"\n| `{key}` |" not in manual] == []
    example = re.search(r"```toml\n(.*?)```", manual, re.DOTALL)[1]
    assert resolve(write(tmp_path, {"pyproject.toml": example}), {}).run
