"""What a file keeps when it is patched, and what becomes of a patch that is cut off."""

import itertools
import json
import os
import shutil
import signal
import struct

import pytest
from harness import contents, write
from surface import FAULTY, MENDED, cli

from safegrad.source.writing import JOURNAL, recover, replace_files

NAMES = ("a.py", "b.py", "models/c.py")
OLD = dict.fromkeys(NAMES, FAULTY.encode())
NEW = dict.fromkeys(NAMES, MENDED.encode())
EDIT = b"# the user's own\n"
ACL = "system.posix_acl_access"
# In the kernel's form: a version, then a tag, rights and an ID each for the owner, user 1234, the group, the mask and
# the others.
ACL_ENTRIES = ((1, 6, -1), (2, 6, 1234), (4, 4, -1), (16, 6, -1), (32, 4, -1))
ACL_VALUE = struct.pack("<I", 2) + b"".join(struct.pack("<HHi", *entry) for entry in ACL_ENTRIES)


def replace_all(folder):
    replace_files({folder / name: data for name, data in NEW.items()})


def killed(folder, count, calls=("replace",)):
    """Patches the files in a process that gets SIGKILL at one of these calls. False if it had finished by then."""
    write(folder, OLD)
    child = os.fork()
    if child == 0:
        counter = itertools.count(1)

        def dying(real):
            return lambda *args: os.kill(os.getpid(), signal.SIGKILL) if next(counter) == count else real(*args)

        try:
            for name in calls:
                setattr(os, name, dying(getattr(os, name)))
            replace_all(folder)
        finally:
            os._exit(0)
    return os.WIFSIGNALED(os.waitpid(child, 0)[1])


def recovered(folder):
    return " ".join(recover(folder / name for name in NAMES))


@pytest.fixture(params=["by rename", "in place"])
def either_way(request, monkeypatch):
    if request.param == "in place":
        # As on macOS.
        monkeypatch.delattr(os, "listxattr", raising=False)


def test_wherever_it_is_killed_the_next_run_leaves_all_of_the_patch_or_none(either_way, tmp_path):
    outcomes = []
    while killed(tmp_path, len(outcomes) + 1, ("fsync", "replace", "unlink")):
        recovered(tmp_path)
        outcomes.append(contents(tmp_path))
    assert OLD in outcomes and NEW in outcomes
    assert [outcome for outcome in outcomes if outcome not in (OLD, NEW)] == []


@pytest.mark.parametrize(
    ("edits", "others", "note"),
    [
        ({"b.py": EDIT}, OLD, "taken back"),
        ({"a.py": FAULTY.encode()}, OLD, "taken back"),
        ({"a.py": EDIT}, NEW, "completed"),
        ({"a.py": EDIT, "b.py": EDIT}, OLD, "stay as they are"),
    ],
    ids=["a file that it had not reached", "one put back by hand", "one that it had written", "both"],
)
def test_an_edit_since_is_never_overwritten(edits, others, note, tmp_path):
    assert killed(tmp_path, 2)
    write(tmp_path, edits)
    assert note in recovered(tmp_path)
    assert contents(tmp_path) == others | edits


def test_half_a_write_in_place_is_no_edit(tmp_path):
    assert killed(tmp_path, 1)
    write(tmp_path, {"a.py": MENDED[:110] + FAULTY[110:]})
    assert contents(tmp_path)["a.py"] not in (OLD["a.py"], NEW["a.py"])
    recovered(tmp_path)
    assert contents(tmp_path) == OLD


def test_fix_recovers_and_a_command_that_writes_nothing_only_tells(tmp_path):
    assert killed(tmp_path, 2)
    half = contents(tmp_path)
    assert "was cut off; `safegrad fix`" in cli("check", ".", cwd=tmp_path).stdout
    assert "was cut off; `safegrad fix`" in cli("fix", "--no-verify", "--diff", ".", cwd=tmp_path).stderr
    assert contents(tmp_path) == half
    done = cli("fix", "--no-verify", ".", cwd=tmp_path)
    assert (done.returncode, "taken back" in done.stdout, contents(tmp_path)) == (0, True, NEW)


def test_a_journal_reaches_no_other_project(tmp_path):
    project = tmp_path / "project"
    assert killed(project, 2)
    half = contents(project)
    copy = shutil.copytree(project, tmp_path / "copy")
    recovered(copy)
    assert (contents(copy), contents(project)) == (OLD, half)

    entries = [[f"../project/{name}", *digests] for name, *digests in json.loads(half[JOURNAL])[:1]]
    write(copy, {JOURNAL: json.dumps(entries)})
    assert (recovered(copy), contents(project)) == ("", half)


@pytest.mark.skipif(not hasattr(os, "setxattr"), reason="Python sets extended attributes only on Linux")
def test_attributes_and_acls_are_kept_and_the_folders_acl_is_not_inherited(either_way, tmp_path):
    write(tmp_path, OLD)
    kept = {"user.origin": b"lab", ACL: ACL_VALUE}
    try:
        for name, value in kept.items():
            os.setxattr(tmp_path / "a.py", name, value)
        os.setxattr(tmp_path, "system.posix_acl_default", ACL_VALUE)
    except OSError as error:
        pytest.skip(f"this file system has none: {error}")
    modes = [(tmp_path / name).stat().st_mode for name in NAMES]
    replace_all(tmp_path)
    assert contents(tmp_path) == NEW and [(tmp_path / name).stat().st_mode for name in NAMES] == modes
    assert {name: os.getxattr(tmp_path / "a.py", name) for name in kept} == kept
    with pytest.raises(OSError, match="No data"):
        os.getxattr(tmp_path / "b.py", ACL)


def test_a_file_that_cannot_be_given_to_its_owner_is_written_in_place(tmp_path, monkeypatch):
    def refuse(*_):
        raise PermissionError(1, "Operation not permitted")

    inode = (write(tmp_path, OLD) / "a.py").stat().st_ino
    monkeypatch.setattr(os, "chown", refuse)
    replace_all(tmp_path)
    assert (contents(tmp_path), (tmp_path / "a.py").stat().st_ino) == (NEW, inode)
