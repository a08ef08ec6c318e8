"""Jupyter notebooks, through `check`, `fix` and `verify`."""

import json
from pathlib import Path

import nbformat
import pytest
from harness import contents, write
from hypothesis import given, settings
from hypothesis import strategies as st
from nbformat.v4 import new_code_cell, new_markdown_cell, new_notebook, new_output, new_raw_cell
from surface import CARRYING, FAULTY, MENDED, cli, findings, git_apply

from safegrad.source.notebook import Notebook
from safegrad.source.text import Edit

PATH = Path("/project/train.ipynb")
FORWARD = "# é\nloss = (w * x).sum()  # größe\nloss"


def saved(*cells, **metadata):
    """As Jupyter writes it. A string stands for a code cell."""
    cells = [new_code_cell(cell) if isinstance(cell, str) else cell for cell in cells]
    return nbformat.writes(new_notebook(cells=cells, metadata=metadata)) + "\n"


def sources(text):
    notebook = nbformat.reads(text, as_version=4)
    nbformat.validate(notebook)
    return [cell.source for cell in notebook.cells]


NOTEBOOK = saved(
    new_markdown_cell("# Training\n\nloss = (w * x).sum()"),
    "%matplotlib inline\n!touch ran\nimport torch",
    "",
    "%%time\nw = torch.ones(3, requires_grad=True)\nx = torch.arange(3.0)\n",
    new_code_cell(FORWARD, outputs=[new_output("stream", text="w * x\n")], execution_count=7),
    new_raw_cell("not Python"),
    "%%bash\nexit 1",
    "x.add_(1)\nloss.backward()\ndisplay(w.grad)",
)


def relaid(change=lambda cell: cell, **layout):
    document = json.loads(NOTEBOOK)
    return json.dumps({**document, "cells": [change(cell) for cell in document["cells"]]}, **layout)


LAYOUTS = {
    "jupyter": NOTEBOOK,
    "crlf": NOTEBOOK.replace("\n", "\r\n"),
    "bom": "\ufeff" + NOTEBOOK,
    "one line, ascii": relaid(separators=(",", ":")),
    "source first, tabs": relaid(lambda cell: dict(reversed(cell.items())), indent="\t"),
    "source as one string": relaid(lambda cell: {**cell, "source": "".join(cell["source"])}, indent=2),
    "crlf in the cells": relaid(lambda cell: {**cell, "source": [s.replace("\n", "\r\n") for s in cell["source"]]}),
}


def mended(text):
    return text.replace("(w * x).sum()  #", "(w * x.clone()).sum()  #").encode()


@pytest.mark.parametrize("layout", LAYOUTS)
def test_only_the_changed_source_line_of_the_json_changes(layout, tmp_path):
    text = LAYOUTS[layout]
    git_apply(cli("fix", "--diff", "--no-verify", ".", cwd=write(tmp_path, {"a.ipynb": text})).stdout, tmp_path)
    assert contents(tmp_path) == {"a.ipynb": mended(text)} != {"a.ipynb": text.encode()}


def test_cells_run_in_order_without_their_magics(tmp_path, runner):
    done = cli("fix", ".", cwd=write(tmp_path, {"a.ipynb": NOTEBOOK}), runner=runner)
    assert (done.returncode, contents(tmp_path)) == (0, {"a.ipynb": mended(NOTEBOOK)})
    assert done.stdout.startswith("SG101 a.ipynb:cell 5:2:13  `x`") and "\nverified on cpu" in done.stdout
    assert "written  a.ipynb:cell 8:1" in done.stdout and "read     a.ipynb:cell 8:2" in done.stdout
    assert cli("fix", ".", cwd=tmp_path, runner=runner).stdout.startswith("no fault in 1 step")


def test_machine_formats_name_the_cell(tmp_path):
    def report(output_format):
        return cli("fix", "--diff", "--no-verify", ".", "--output-format", output_format, cwd=tmp_path).stdout

    write(tmp_path, {"a.ipynb": NOTEBOOK})
    (found,) = json.loads(report("json"))
    (edit,) = found["fix"]["edits"]
    assert (found["cell"], found["location"], edit["cell"], edit["location"]["row"]) == (
        5,
        {"row": 2, "column": 13},
        5,
        2,
    )
    assert "file=a.ipynb::cell 5, line 2: " in report("github")
    assert '"text": "cell 5, line 2: ' in report("sarif")


@pytest.mark.parametrize("layout", LAYOUTS)
def test_sarif_points_at_the_line_of_the_json(layout, tmp_path):
    done = cli("check", ".", "--output-format", "sarif", cwd=write(tmp_path, {"a.ipynb": LAYOUTS[layout]}))
    (result,) = json.loads(done.stdout)["runs"][0]["results"]
    places = [*result["locations"], *result["relatedLocations"]]
    lines = [LAYOUTS[layout].split("\n")[place["physicalLocation"]["region"]["startLine"] - 1] for place in places]
    quoted = ["(w * x).sum()  #", "(w * x).sum()  #", "x.add_(1)", "loss.backward()"]
    assert all(code in line for code, line in zip(quoted, lines, strict=True))


@pytest.mark.parametrize("timed", ["%time loss = (w * x).sum()  # note", "loss = %time (w * x).sum()"])
def test_a_timed_line_runs_and_is_patched(timed, tmp_path, runner):
    text = FAULTY.replace("loss = (w * x).sum()", timed).replace("loss.backward", "%timeit -n1 -r 1 loss.backward")
    right = text.replace("w * x", "w * x.clone()")
    write(tmp_path, {"a.ipynb": saved(text)})
    done = cli("fix", ".", "--output-format", "json", cwd=tmp_path, runner=runner)
    (found,) = json.loads(done.stdout)
    assert found["verdict"]["status"] == "verified" and sources((tmp_path / "a.ipynb").read_text()) == [right]
    assert found["fix"]["edits"][0]["content"] == right.splitlines(keepends=True)[4]


def test_code_that_timeit_assigns_is_patched(tmp_path, runner):
    text = FAULTY.replace("loss = ", "%timeit loss = ").replace(".sum()\n", ".sum(); ").replace("(1)\n", "(1); ")
    assert cli("fix", ".", cwd=write(tmp_path, {"a.ipynb": saved(text)}), runner=runner).returncode == 0
    assert sources((tmp_path / "a.ipynb").read_text()) == [text.replace("w * x", "w * x.clone()")]


def test_a_line_can_be_added_below_a_timed_one(tmp_path, runner):
    text = CARRYING.replace("opt.step()", "%time opt.step()")
    assert cli("fix", ".", cwd=write(tmp_path, {"a.ipynb": saved(text)}), runner=runner).returncode == 0
    assert sources((tmp_path / "a.ipynb").read_text()) == [text + "    h = h.detach()\n"]


@pytest.mark.parametrize("cell", ["%time f(x)", "y = %time f(x)", "%timeit -n 2 y = f(x)", "t = %timeit -o f(x)"])
def test_a_column_on_a_timed_line_is_the_cells(cell):
    notebook = Notebook.decode(PATH, saved(cell).encode())
    assert notebook.shown_character(3, notebook.lines[2].index("f(x)")) == cell.index("f(x)")


@pytest.mark.parametrize(
    ("cell", "is_a_patch"),
    [("%time h *= 2", True), ("%timeit h *= 2", False), ("def f(h):\n    if h:\n        %time h *= 2", False)],
)
def test_a_patch_may_not_bind_a_name_that_ipython_would_throw_away(cell, is_a_patch):
    notebook = Notebook.decode(PATH, saved(cell).encode())
    start = notebook.text.index("*=")
    assert notebook.edited([Edit(PATH, start, start + 2, "= h *")]).parses() == is_a_patch


def counted(*cells):
    return saved(*(new_code_cell(source, execution_count=count) for count, source in cells))


IMPORT, _, MAKE_W, MAKE_X, *TRAIN = FAULTY.splitlines()
SHUFFLED = counted((9, IMPORT), (2, MAKE_W), (5, "\n".join(TRAIN)), (None, "w.grad.sum()"), (3, MAKE_X))


def test_execution_counts_are_followed_if_top_to_bottom_fails(tmp_path, runner):
    done = cli("fix", "a.ipynb", cwd=write(tmp_path, {"a.ipynb": SHUFFLED}), runner=runner)
    assert (done.returncode, (tmp_path / "a.ipynb").read_text()) == (0, SHUFFLED.replace("w * x", "w * x.clone()"))
    assert "SG101 a.ipynb:cell 3:1:13" in done.stdout and "execution counts: 1, 2, 5, 3, 4" in done.stdout

    write(tmp_path, {"old.ipynb": SHUFFLED, "wrong.ipynb": SHUFFLED.replace("w * x", "w * 2")})
    assert "verified on" in cli("verify", "old.ipynb", "a.ipynb", cwd=tmp_path, runner=runner).stdout
    assert "refuted on" in cli("verify", "old.ipynb", "wrong.ipynb", cwd=tmp_path, runner=runner).stdout


def test_execution_counts_are_not_followed_if_top_to_bottom_reaches_the_fault(tmp_path, runner):
    # In the order of the counts there is no fault.
    text = counted((1, FAULTY.partition("x.add_")[0]), (3, "x.add_(1)"), (2, "loss.backward()"))
    done = cli("fix", ".", cwd=write(tmp_path, {"a.ipynb": text}), runner=runner)
    assert "verified on" in done.stdout and "execution counts" not in done.stdout


def test_a_notebook_that_fails_in_both_orders_says_so(tmp_path, runner):
    write(tmp_path, {"a.ipynb": SHUFFLED.replace(MAKE_X, "x = undefined")})
    done = cli("fix", ".", cwd=tmp_path, runner=runner)
    assert done.returncode == 1 and "a.ipynb:cell 3:1 with NameError" in done.stdout and "fails too" in done.stdout


def test_a_new_line_lands_in_its_cell(tmp_path, runner):
    setup, loop = CARRYING.replace("opt.zero_grad()", "!echo step\n    opt.zero_grad()").rstrip().split("\nfor ")
    write(tmp_path, {"a.ipynb": saved(setup, f"for {loop}", "h")})
    assert cli("fix", ".", cwd=tmp_path, runner=runner).returncode == 0
    assert sources((tmp_path / "a.ipynb").read_text()) == [setup, f"for {loop}\n    h = h.detach()", "h"]


def test_a_notebook_can_be_the_script_for_a_module(tmp_path, runner):
    module = "def forward(w, x):\n    return (w * x).sum()\n"
    notebook = saved("from model import forward", FAULTY.replace("(w * x).sum()", "forward(w, x)"))
    done = cli("fix", ".", cwd=write(tmp_path, {"a.ipynb": notebook, "model.py": module}), runner=runner)
    assert done.returncode == 0 and "saved    model.py:2" in done.stdout and "a.ipynb:cell 2:6" in done.stdout


def test_a_failure_is_named_by_its_cell(tmp_path, runner):
    write(tmp_path, {"a.ipynb": saved("1"), "data.ipynb": saved("1", "\nopen('data')", FAULTY)})
    done = cli("fix", ".", cwd=tmp_path, runner=runner)
    assert done.returncode == 1 and "fails at data.ipynb:cell 2:2 with FileNotFoundError" in done.stdout


def test_verify_takes_two_notebooks(tmp_path, runner):
    wrong = NOTEBOOK.replace("(w * x).sum()  #", "(w * 2).sum()  #")
    write(tmp_path, {"old.ipynb": NOTEBOOK, "right.ipynb": mended(NOTEBOOK), "wrong.ipynb": wrong})
    assert "\nverified on" in cli("verify", "old.ipynb", "right.ipynb", cwd=tmp_path, runner=runner).stdout
    assert "\nrefuted on" in cli("verify", "old.ipynb", "wrong.ipynb", cwd=tmp_path, runner=runner).stdout


@pytest.mark.parametrize(
    ("cell", "expected"),
    [
        ("!echo it's (\nn = 1\n%env A=1", 1),
        ("n = 1\nfiles = !ls\nt = %timeit -o n", 1),
        ("n = 1\nn?\n??n\ntorch.*grad*?", 1),
        ("n = 1\npip install torch", 1),
        ("for n in (1, 2):\n    !echo {n} \\\n  more \\\n        n = 3", 2),
        ("!pip install a \\\n  b\nn = 1", 1),
        ("n = (7\n% 4)", 3),
        ("n = len('''\n!ab''')", 4),
        ("%%capture out\nn = 1", 1),
        ("%%writefile model.py\nn = 1", 0),
        ("%time n = 1", 1),
        ("n = %time 1 + 1  # note\r\n", 2),
        ("for i in (1, 2):\n    %time n += i", 3),
        ("%time for i in (1, 2): n += i", 3),
        ("%time n = 1 + \\\n  2\nn += 1", 4),
        ("seen = []\nt = %timeit -o -n 5 -r2 seen.append(1)\nn = len(seen)", 1),
        ("seen = []\n%timeit n = seen.append(1)\nn += len(seen)", 1),
        ("%time\n%time !ls\n%time # nothing\n%timer n = 1", 0),
        ("cd /content/drive", 0),
        ("ls -la\n", 0),
        ("cd = 2\ncd /= 2\nn = cd", 1),
        ("\n  n = 1\n  !ls\n  n += 1", 2),
        ("  # note\nn = 1", 1),
    ],
)
def test_ipythons_lines_are_hidden_and_pythons_are_not(cell, expected):
    data, variables = saved("n = 0", cell).encode(), {}
    notebook = Notebook.decode(PATH, data)
    exec(notebook.text, variables)
    assert (variables["n"], notebook.cells[2], notebook.encode()) == (expected, cell, data)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (saved("x = 1", new_markdown_cell(), "!ls\nx = (1,\n"), ":cell 3:2: syntax error"),
        (saved("if x:\n    y = 1", "# note\n    z = 2"), ":cell 2:2: syntax error: unexpected indent"),
        (saved("x = " + "-" * 100_000 + "1"), ":cell 1:1: syntax error: nested too deeply"),
        ('{\n<<<<<<< HEAD\n "cells": []}', ":2: not valid JSON"),
        ("", ":1: not valid JSON"),
        ('{"nbformat": 3, "worksheets": []}', ": not a notebook of format 4: 'cells'"),
        (NOTEBOOK.replace('"code"', '"Code"'), ": not a notebook of format 4: 'Code'"),
        ("[]", ": not a notebook of format 4"),
    ],
    ids=lambda value: value[:30],
)
def test_a_broken_notebook_is_named_with_its_place(text, message, tmp_path):
    done = cli("check", ".", cwd=write(tmp_path, {"a.ipynb": text, "b.py": FAULTY}))
    assert done.returncode == 2 and f"a.ipynb{message}" in done.stderr and "SG101 b.py" in done.stdout


def test_an_indented_cell_does_not_join_the_block_above_it(tmp_path, runner):
    def indented(text):
        return saved("if False:\n    pass", "".join(f"    {line}\n" for line in text.splitlines()))

    done = cli("fix", ".", cwd=write(tmp_path, {"a.ipynb": indented(FAULTY)}), runner=runner)
    assert done.stdout.startswith("SG101 a.ipynb:cell 2:5:17")
    assert sources((tmp_path / "a.ipynb").read_text()) == sources(indented(MENDED))


def test_other_languages_checkpoints_and_noqa_are_passed_over(tmp_path):
    files = {
        "r.ipynb": saved("x <- c(1, 2) %*% y", kernelspec={"name": "ir", "display_name": "R", "language": "R"}),
        "julia.ipynb": saved("using Flux", language_info={"name": "julia"}),
        ".ipynb_checkpoints/a.ipynb": NOTEBOOK,
        "silenced.ipynb": NOTEBOOK.replace("# größe", "# noqa: SG101"),
        "a.ipynb": NOTEBOOK,
    }
    assert findings(".", cwd=write(tmp_path, files)) == [("a.ipynb", "SG101")]


@pytest.mark.parametrize(
    ("old", "new"),
    [("\nb = 2", "\n    b = 2"), ("# safegrad: cell 2", "    # safegrad: cell 2"), ("a = 1\n", "a = 1\nif a:\n")],
)
def test_an_edit_that_reaches_across_cells_is_not_a_patch(old, new):
    notebook = Notebook.decode(PATH, saved("if True:\n    a = 1", "b = 2").encode())
    start = notebook.text.index(old)
    assert notebook.parses() and not notebook.edited([Edit(PATH, start, start + len(old), new)]).parses()


STATEMENTS = st.sampled_from(["a = 1", "é = '\\n\"]'", "# ,:", "!ls", ""])
CELLS = st.lists(st.lists(STATEMENTS, max_size=4).map("\n".join), min_size=1, max_size=4)


@settings(derandomize=True, database=None, deadline=None, max_examples=150)
@given(CELLS, st.sampled_from(["b = 2\n", "ü = 3\nc = 4\n"]), st.booleans(), st.data())
def test_an_edited_notebook_is_saved_as_jupyter_would_save_it(cells, added, replaces, data):
    text = saved(new_markdown_cell("é"), *cells)
    notebook = Notebook.decode(PATH, text.encode())
    index = data.draw(st.integers(0, len(cells) - 1))
    lines = [line + "\n" for line in cells[index].split("\n")]
    row = data.draw(st.integers(0, len(lines) - 1))
    line = notebook.lines.index(f"# safegrad: cell {index + 2}\n") + 2 + row
    edited = notebook.edited([Edit(PATH, notebook.line_starts[line], notebook.line_starts[line + replaces], added)])
    lines[row : row + replaces] = [added]
    expected = nbformat.reads(text, as_version=4)
    expected.cells[index + 1].source = "".join(lines).removesuffix("\n")
    assert edited.parses() and notebook.cell_and_line(line + 1) == (index + 2, row + 1)
    assert sources(edited.encode().decode()) == [cell.source for cell in expected.cells]
    if cells[index]:
        assert edited.encode().decode() == nbformat.writes(expected) + "\n"
