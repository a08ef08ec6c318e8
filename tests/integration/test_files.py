"""Source files as people save them: how they are found, read and written."""

import os
from pathlib import Path

import pytest
from harness import contents, write
from surface import CARRYING, FAULTY, MENDED, cli, findings, git_apply

from safegrad.source.discovery import MOST_NOTEBOOK_BYTES, load
from safegrad.source.errors import InputError
from safegrad.source.text import MOST_CODE_BYTES, Edit, apply_edits
from safegrad.source.writing import write_patch

IN_A_BLOCK = "import torch\nif __name__ == '__main__':\n" + "".join(f"\t{line}\n" for line in FAULTY.splitlines()[2:])
SAVED = {
    "crlf": FAULTY.replace("\n", "\r\n").encode(),
    "cr": FAULTY.replace("\n", "\r").encode(),
    "mixed line ends": FAULTY.replace("\n", "\r\n", 3).encode(),
    "bom": FAULTY.encode("utf-8-sig"),
    "bom and a fault in the first line": FAULTY.replace("\n\n", "\n").replace("\n", "; ").encode("utf-8-sig"),
    "latin-1": ("# -*- coding: latin-1 -*-\n" + FAULTY.replace("loss = ", "é = 'ü'; loss = ")).encode("latin-1"),
    "shift-jis": ("#!/bin/python\n# coding=shift_jis\n" + FAULTY.replace("loss", "損失")).encode("shift_jis"),
    "tabs": IN_A_BLOCK.encode(),
    "form feeds": FAULTY.replace("\nloss =", "\n\f\n\floss =").encode(),
    "other line separators": FAULTY.replace("\nloss =", "\n# \u2028 \x85 \x0b\n'\u2029'; loss =").encode(),
    "no final newline": FAULTY.rstrip().encode(),
    "non-ascii names": FAULTY.replace("loss", "größe𝓛").encode(),
    "one-line for": FAULTY.replace("loss = ", "for _ in range(1): loss = ").encode(),
    "continued line": FAULTY.replace("loss = ", "loss = \\\n    ").encode(),
    "odd spacing": (FAULTY + "try :  pass  \nexcept  OSError :\n  pass\n \t").encode(),
    "400 terms": FAULTY.replace(".sum()", ".sum()" + " + w[0]" * 400).encode(),
}


@pytest.mark.parametrize("name", SAVED)
def test_only_the_edit_changes_and_the_diff_applies(name, tmp_path, runner):
    data, expected = SAVED[name], {"train.py": SAVED[name].replace(b"w * x", b"w * x.clone()")}
    git_apply(cli("fix", "--diff", "--no-verify", ".", cwd=write(tmp_path, {"train.py": data})).stdout, tmp_path)
    assert contents(tmp_path) == expected
    done = cli("fix", ".", cwd=write(tmp_path, {"train.py": data}), runner=runner)
    assert (done.returncode, contents(tmp_path)) == (0, expected)
    assert "\nverified on" in done.stdout


@pytest.mark.parametrize(("newline", "indent", "end"), [("\r\n", "    ", "\r\n"), ("\n", "\t", ""), ("\r\n", "  ", "")])
def test_a_new_last_line_takes_the_files_style(newline, indent, end, tmp_path, runner):
    def saved(text):
        return text.rstrip().replace("    ", indent).replace("\n", newline) + end

    done = cli("fix", "--diff", ".", cwd=write(tmp_path, {"train.py": saved(CARRYING)}), runner=runner)
    git_apply(done.stdout, tmp_path)
    assert contents(tmp_path) == {"train.py": saved(CARRYING + "    h = h.detach()").encode()}


@pytest.mark.parametrize("name", ["a b.py", "größe.py", "-x.py", 'q"uote\\.py', "tab\tand\nline.py", "\udcff.py"])
def test_the_diff_applies_whatever_the_files_name(name, tmp_path):
    git_apply(cli("fix", "--diff", "--no-verify", ".", cwd=write(tmp_path, {name: FAULTY})).stdout, tmp_path)
    assert contents(tmp_path) == {name: MENDED.encode()}


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"x = 1\r\n\r\nprint 'old'\r\n", ":3: syntax error"),
        (b"if x:\n\ta\n        b\n", ":3: syntax error: inconsistent use of tabs"),
        (b"x = 1\ny = 2\nz = 'caf\xe9'\n", ":3: not valid utf-8"),
        (b"# coding: klingon\n", ":1: cannot be decoded: unknown encoding"),
        (b"# coding: hex\n", ":1: cannot be decoded"),
        ("x = 1\n".encode("utf-16"), ":1: cannot be decoded"),
        (b"x = 1\0\n", ": syntax error: source code string cannot contain null bytes"),
        (b"x = " + b"[" * 3000 + b"]" * 3000, ":1: syntax error: too many nested parentheses"),
        (b"x = " + b"-" * 100_000 + b"1", ": syntax error: nested too deeply"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_that_cannot_be_parsed_is_named_and_the_others_are_fixed(data, message, tmp_path):
    done = cli("fix", "--no-verify", ".", cwd=write(tmp_path, {"bad.py": data, "train.py": FAULTY}))
    assert done.returncode == 2 and f"error: bad.py{message}" in done.stderr
    assert contents(tmp_path) == {"bad.py": data, "train.py": MENDED.encode()}


@pytest.mark.parametrize(("name", "limit"), [("big.py", MOST_CODE_BYTES), ("big.ipynb", MOST_NOTEBOOK_BYTES)])
def test_a_file_past_the_size_limit_is_refused_unread(name, limit, tmp_path, monkeypatch):
    os.truncate(write(tmp_path, {name: ""}) / name, limit + 1)
    read_bytes = Path.read_bytes
    monkeypatch.setattr(Path, "read_bytes", lambda path: pytest.fail("read") if path.name == name else read_bytes(path))
    done = cli("check", name, cwd=tmp_path)
    assert done.returncode == 2 and f"{name}: larger than the limit of {limit // 10**6} MB" in done.stderr


def found_in(folder, *arguments):
    return [name for name, _ in findings(*arguments, cwd=folder)]


def test_environments_hidden_folders_and_other_files_are_passed_over(tmp_path):
    skipped = ["env/a.py", "conda/a.py", "lib/site-packages/a.py", ".tox/a.py", "node_modules/a.py", "a.txt", ".#a.py"]
    write(tmp_path, dict.fromkeys([*skipped, "src/a.py"], FAULTY) | {"env/pyvenv.cfg": "", "conda/conda-meta/x": ""})
    os.mkfifo(tmp_path / "pipe.py")
    (tmp_path / "loop.py").symlink_to("loop.py")
    (tmp_path / "dangling.py").symlink_to("gone.py")
    (tmp_path / "src" / "up").symlink_to("..")
    assert found_in(tmp_path, ".") == ["src/a.py"]
    assert found_in(tmp_path, ".tox", "env/a.py") == [".tox/a.py", "env/a.py"]


def test_gits_ignore_files_are_followed(tmp_path):
    names = ["build/a.py", "private.py", "src/a.py", "src/a_gen.py", "src/kept_gen.py", "src/local.py", "local.py"]
    ignores = {
        ".gitignore": "\ufeffbuild/\r\n*_gen.py\r\nnot-a-pattern\\\r\n",
        "src/.gitignore": "/local.py\n!kept_gen.py\n",
        ".git/info/exclude": "private.py\n",
    }
    write(tmp_path, dict.fromkeys(names, FAULTY) | ignores)
    assert found_in(tmp_path, ".") == ["local.py", "src/a.py", "src/kept_gen.py"]
    assert found_in(tmp_path / "src", ".") == ["a.py", "kept_gen.py"]
    assert found_in(tmp_path, "build", "private.py") == ["build/a.py", "private.py"]


def test_a_folder_that_cannot_be_listed_is_named(tmp_path, monkeypatch):
    def listdir(path, real=os.listdir):
        if str(path).endswith("locked"):
            raise PermissionError(13, "Permission denied")
        return real(path)

    write(tmp_path, {"locked/a.py": FAULTY, "train.py": FAULTY})
    monkeypatch.setattr(os, "listdir", listdir)
    done = cli("check", ".", cwd=tmp_path)
    assert done.returncode == 2 and "locked: cannot be read" in done.stderr and "SG101 train.py" in done.stdout


def test_links_and_modes_are_kept_and_a_link_out_of_the_folder_is_not_followed(tmp_path):
    write(tmp_path, {"project/real.py": FAULTY, "outside.py": FAULTY})
    (tmp_path / "project/real.py").chmod(0o751)
    links = {tmp_path / "project/link.py": "real.py", tmp_path / "project/out.py": "../outside.py"}
    for link, target in links.items():
        link.symlink_to(target)
    assert cli("fix", "--no-verify", "project", cwd=tmp_path).stdout.endswith("changed project/real.py\n")
    assert (tmp_path / "project/real.py").stat().st_mode & 0o777 == 0o751
    assert (tmp_path / "outside.py").read_text() == FAULTY
    cli("fix", "--no-verify", "project/out.py", cwd=tmp_path)
    assert all(link.is_symlink() and link.read_text() == MENDED for link in links)


@pytest.fixture
def patch(tmp_path):
    """Three files, before and after an edit to each."""
    old, _ = load([write(tmp_path, {f"{name}.py": f"{name} = 1\n" for name in "abc"})])
    return old, apply_edits(old, [Edit(path, 4, 5, "2") for path in old])


def test_a_patch_lands_whole_and_a_reader_never_sees_half_a_file(patch, tmp_path):
    with (tmp_path / "a.py").open() as opened_before:
        write_patch(*patch)
        assert opened_before.read() == "a = 1\n"
    assert contents(tmp_path) == {f"{name}.py": f"{name} = 2\n".encode() for name in "abc"}


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a file away")
def test_root_leaves_a_file_with_its_owner(patch, tmp_path):
    os.chown(tmp_path / "a.py", 1234, 4321)
    write_patch(*patch)
    assert ((tmp_path / "a.py").stat().st_uid, (tmp_path / "a.py").stat().st_gid) == (1234, 4321)


@pytest.mark.parametrize(
    ("meanwhile", "message"),
    [
        (lambda path: path.write_text("c = 3\n"), "c.py changed while safegrad ran"),
        (lambda path: path.write_bytes(b"c = 1\r\n"), "c.py changed while safegrad ran"),
        (lambda path: path.unlink(), "no file was changed"),
        (lambda path: path.chmod(0o444), "c.py is read-only"),
    ],
    ids=["edited", "line ends changed", "deleted", "read-only"],
)
def test_one_file_in_the_way_stops_the_whole_patch(meanwhile, message, patch, tmp_path):
    meanwhile(tmp_path / "c.py")
    before = contents(tmp_path)
    with pytest.raises(InputError, match=message):
        write_patch(*patch)
    assert contents(tmp_path) == before


@pytest.mark.parametrize(
    ("call", "error", "raised"),
    [
        ("fsync", OSError(28, "No space left on device"), InputError),
        ("replace", PermissionError(1, "Operation not permitted"), InputError),
        ("replace", KeyboardInterrupt(), KeyboardInterrupt),
    ],
)
def test_a_failure_halfway_takes_the_patch_back(call, error, raised, patch, tmp_path, monkeypatch):
    real, calls, before = getattr(os, call), [], contents(tmp_path)

    def third_fails(*arguments):
        calls.append(arguments)
        if len(calls) == 3:
            raise error
        return real(*arguments)

    monkeypatch.setattr(os, call, third_fails)
    with pytest.raises(raised):
        write_patch(*patch)
    assert contents(tmp_path) == before


def test_a_patch_that_does_not_parse_is_not_written(patch, tmp_path):
    (old, new), before = patch, contents(tmp_path)
    with pytest.raises(InputError, match="c.py would not parse"):
        write_patch(old, apply_edits(new, [Edit(tmp_path / "c.py", 0, 0, "(")]))
    assert contents(tmp_path) == before


def test_a_file_whose_encoding_would_respell_other_bytes_is_not_written(tmp_path):
    # cp932 has two spellings of this character, and writes the other.
    data = b"# coding: cp932\n# \x87\x90\n" + FAULTY.encode()
    done = cli("fix", "--no-verify", ".", cwd=write(tmp_path, {"train.py": data}))
    assert done.returncode == 2 and "would store differently" in done.stderr
    assert contents(tmp_path) == {"train.py": data}
