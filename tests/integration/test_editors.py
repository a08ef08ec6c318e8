"""What `safegrad init` writes for VS Code and PyCharm."""

import json
import os
import re
import shlex
from xml.etree import ElementTree

import pytest
from harness import ROOT, contents
from hypothesis import given, settings
from hypothesis import strategies as st
from surface import FAULTY, cli

from safegrad.cli.editors import jsonc, pycharm, vscode
from safegrad.source.errors import InputError

CHECK, PREVIEW, FIX = vscode.TASKS
both_editors = pytest.mark.parametrize("editor", [vscode, pycharm], ids=["vscode", "pycharm"])


@pytest.fixture
def project(tmp_path):
    folder = tmp_path / "my project"
    folder.mkdir()
    return folder


@pytest.fixture
def script(project):
    return write(project / "sub folder" / "train model.py", FAULTY)


def write(path, content):
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def tasks_file(project):
    return project / ".vscode" / "tasks.json"


def after_init(project, text):
    path = write(tasks_file(project), text)
    assert vscode.init(project) == [path]
    assert vscode.init(project) == []
    return path.read_bytes().decode()


def only_adds(old, new):
    remaining = iter(new)
    return all(character in remaining for character in old)


def run_task(task, project, file, runner=None):
    """The exit code, and the problems that the task's matcher reads from its output."""
    assert task["args"][:2] == ["-m", "safegrad"]
    arguments = [argument.replace("${file}", str(file)) for argument in task["args"][2:]]
    done = cli(*arguments, cwd=project, runner=runner)
    assert done.returncode in (0, 1), done.stderr

    pattern = task["problemMatcher"]["pattern"]
    fields = ("file", "line", "column", "code", "message")
    problems = []
    for line in (done.stdout + done.stderr).splitlines():
        if match := re.search(pattern["regexp"], line):
            problems.append({field: match[pattern[field]] for field in fields})
    return done.returncode, problems


def assert_points_at_the_fault(problems, file):
    (problem,) = problems
    assert (problem["file"], problem["code"]) == (str(file), "SG101")
    assert FAULTY.splitlines()[int(problem["line"]) - 1][int(problem["column"]) - 1 :].startswith("x).sum()")
    assert "backward" in problem["message"]


@both_editors
def test_init_names_what_it_wrote_and_then_changes_nothing(editor, project):
    written = editor.init(project)
    first = contents(project)
    assert written and {str(path.relative_to(project)) for path in written} == set(first)
    assert editor.init(project) == []
    assert contents(project) == first


@both_editors
def test_this_repositorys_configurations_are_current(editor, project):
    for path in editor.init(project):
        assert (ROOT / path.relative_to(project)).read_text() == path.read_text()


@both_editors
def test_a_missing_folder_is_not_created(editor, project):
    with pytest.raises(InputError, match="no such folder"):
        editor.init(project / "typo")
    assert not (project / "typo").exists()


@both_editors
def test_a_file_where_the_folder_belongs_is_reported(editor, project):
    write(project / ".vscode", "kept")
    write(project / ".run", "kept")
    with pytest.raises(InputError, match="cannot be (read|written)"):
        editor.init(project)
    assert list(contents(project).values()) == [b"kept", b"kept"]


@pytest.mark.parametrize(
    "text",
    [
        "",
        "\ufeff",
        "// nothing yet",
        "/* nothing yet */\n",
        "{}",
        '{"version": "2.0.0"}',
        '{"tasks": []}',
        '{"tasks": [/* none */]} // end',
        '{"tasks": [{"label": "a"},],}',
        '{"tasks": [null, {"label": ["not a string"]}, {"type": "npm"}]}',
        '{\n  "tasks": [\n    {"label": "a"} // no comma, and a ]  \n  ]\n}\n',
        '{\n  "tasks": [\n    {"label": "a"} /* over\n  two lines */ ]\n}\n',
        '{\n  "tasks": [\n    {"label": "a"}\n    // last\n    ,\n  ]\n}\n',
        r'{"tasks": [{"label": "// \" /* ,]", "command": "C:\\"}]}',
        '{"linux": {"tasks": []}, "note": "\\"tasks\\": [", "tasks": [], "inputs": [{"id": "é"}]}',
        '{\n  // "tasks": [],\n  "version": "2.0.0" // why\n}',
        '{"tasks": [{"label": "shadowed"}], "t\\u0061sks": []}',
    ],
)
def test_existing_settings_and_comments_survive(project, text):
    new = after_init(project, text)
    old_settings = jsonc.loads(text)
    tasks = [*old_settings.get("tasks", []), *vscode.TASKS]
    assert jsonc.loads(new) == {"version": "2.0.0", **old_settings, "tasks": tasks}
    assert only_adds(text, new)
    assert all(match[0] in new for match in jsonc.COMMENT.finditer(text))


def test_new_tasks_follow_the_files_style(project):
    head = '\ufeff{\r\n\t"version": "2.0.0",\r\n\t"tasks": [\r\n\t\t{"label": "a"}, // mine\r\n'
    tail = "\t],\r\n}"
    new = after_init(project, head + tail)
    assert new.startswith(head + '\t\t{\r\n\t\t\t"label": "safegrad: check the project",\r\n')
    assert new.endswith("\t\t},\r\n" + tail)
    assert new.count("\n") == new.count("\r\n")


def test_a_new_file_is_plain_json(project):
    assert json.loads(after_init(project, "")) == {"version": "2.0.0", "tasks": list(vscode.TASKS)}


GAPS = st.sampled_from(["", " ", "\n", "\r\n\t", '// ", ]\n', "/* } */", "/*\n//*/"])
VALUES = st.text('"\\/*,]}: aé', max_size=6) | st.integers() | st.lists(st.none(), max_size=2)


@settings(derandomize=True, database=None, deadline=None)
@given(st.lists(VALUES, max_size=3), st.booleans(), st.data())
def test_comments_may_lie_between_any_two_tokens(values, trailing_comma, data):
    items = [token for value in values for token in (json.dumps(value), ",")]
    tokens = ["{", '"tasks"', ":", "[", *(items if trailing_comma else items[:-1]), "]", "}", ""]
    text = "".join(data.draw(GAPS) + token for token in tokens)
    new = jsonc.add_member(jsonc.extend_array(text, "tasks", [{"a": 1}, 2]), "more", [3])
    assert jsonc.loads(new) == {"tasks": [*values, {"a": 1}, 2], "more": [3]}
    assert only_adds(text, new)


def test_an_edited_task_is_kept_and_the_missing_ones_are_added(project):
    edited = {**FIX, "args": [*FIX["args"], "--", "python", "train.py"]}
    assert jsonc.loads(after_init(project, json.dumps({"tasks": [edited]})))["tasks"] == [edited, CHECK, PREVIEW]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('/* a\nb */ {\n"tasks": [{} {}]}', "3: not valid JSON"),
        ('{\r\n"tasks": [,]}', "2: not valid JSON"),
        ('{"tasks": [1,,]}', "1: not valid JSON"),
        ("{}\n/* never closed", "2: not valid JSON"),
        ("// a list\n[]", "2: the top value is not an object"),
        ('{\n"tasks": {}}', '2: "tasks" is not an array'),
        ('{\n\n"version": "0.1.0"}', '3: the tasks need "version": "2.0.0"'),
        (b"{\n// caf\xe9\n}", "2: not UTF-8"),
    ],
)
def test_an_unusable_tasks_file_is_named_with_its_line_and_left_alone(project, content, message):
    write(tasks_file(project), content)
    before = contents(project)
    with pytest.raises(InputError, match=re.escape(f"tasks.json:{message}")):
        vscode.init(project)
    assert contents(project) == before


def test_a_linked_tasks_file_keeps_its_link_and_mode(project):
    target = write(project / "team.json", "{}")
    target.chmod(0o640)
    tasks_file(project).parent.mkdir()
    tasks_file(project).symlink_to(target)
    vscode.init(project)
    assert tasks_file(project).is_symlink() and target.stat().st_mode & 0o777 == 0o640
    assert len(json.loads(target.read_text())["tasks"]) == 3


def test_a_read_only_tasks_file_is_left_alone(project, monkeypatch):
    path = write(tasks_file(project), "{}")
    # A mode would not do: root may write to any file.
    monkeypatch.setattr(os, "access", lambda *_: False)
    with pytest.raises(InputError, match="read-only"):
        vscode.init(project)
    assert path.read_text() == "{}"


def test_the_matcher_reads_the_check_tasks_output(project, script):
    code, problems = run_task(CHECK, project, script)
    assert code == 1
    assert_points_at_the_fault(problems, script.relative_to(project))


def test_the_matcher_points_at_a_notebook_and_not_at_a_file_named_after_its_cell(project):
    notebook = {"cells": [{"cell_type": "code", "source": FAULTY}]}
    write(project / "a b.ipynb", json.dumps(notebook))
    _, [problem] = run_task(CHECK, project, None)
    assert (problem["file"], problem["code"]) == ("a b.ipynb", "SG101")


@pytest.mark.parametrize(
    ("editor", "first"), [("vscode", ".vscode/tasks.json"), ("pycharm", ".run/safegrad-check.run.xml")]
)
def test_the_init_command_says_what_it_did(editor, first, project):
    done = cli("init", editor, "my project", cwd=project.parent)
    assert done.returncode == 0 and done.stdout.startswith(f"wrote my project/{first}\n")
    assert cli("init", editor, cwd=project).stdout == "nothing to add\n"


def test_the_preview_task_writes_nothing_and_names_an_outside_file_in_full(project, runner):
    outside = write(project.parent / "other folder" / "train.py", FAULTY)
    code, problems = run_task(PREVIEW, project, outside, runner)
    assert (code, outside.read_text()) == (1, FAULTY)
    assert_points_at_the_fault(problems, outside)


def test_the_fix_task_repairs_the_file(project, script, runner):
    code, problems = run_task(FIX, project, script, runner)
    assert code == 0 and script.read_text() != FAULTY
    assert_points_at_the_fault(problems, script.relative_to(project))


def test_pycharm_runs_the_same_commands_as_vscode(project):
    for path, task in zip(pycharm.init(project), vscode.TASKS, strict=True):
        (configuration,) = ElementTree.parse(path).getroot()
        options = {option.get("name"): option.attrib["value"] for option in configuration.iter("option")}
        assert configuration.get("name") == task["label"]
        assert (options["MODULE_MODE"], options["IS_MODULE_SDK"], options["SDK_HOME"]) == ("true", "true", "")
        # PyCharm quotes the path itself.
        parameters = shlex.split(options["PARAMETERS"].replace("$FilePath$", '"/a b/c.py"'))
        expected = [argument.replace("${file}", "/a b/c.py") for argument in task["args"]]
        assert ["-m", options["SCRIPT_NAME"], *parameters, "--output-format", "concise"] == expected


def test_edited_renamed_and_moved_run_configurations_are_kept(project):
    check, preview, fix = pycharm.init(project)
    check.write_text(check.read_text().replace("check the project", "lint").replace("check .", "check src"))
    preview.rename(preview.with_name("mine.run.xml"))
    before = contents(project)
    fix.unlink()
    assert pycharm.init(project) == [fix]
    assert contents(project) == before


@pytest.mark.parametrize(
    ("content", "line"),
    [("<component>\n<<<<<<< HEAD\n</component>", 2), ("", 1), ('<?xml version="1.0" encoding="none"?><a/>', 1)],
)
def test_a_broken_run_configuration_is_named_with_its_line(project, content, line):
    write(project / ".run" / "mine.run.xml", content)
    before = contents(project)
    with pytest.raises(InputError, match=rf"mine\.run\.xml:{line}: not valid XML"):
        pycharm.init(project)
    assert contents(project) == before
