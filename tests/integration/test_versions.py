"""`verify` runs each version with its own files, also those that are not Python."""

import pytest
from harness import CRASHING, FIXED, write
from surface import cli, commit_all

RATE = (
    "opt = sgd(net)\nimport os\nif os.path.exists('rate'):\n    opt.param_groups[0]['lr'] = float(open('rate').read())"
)
OLD, NEW = (text.replace("opt = sgd(net)", RATE) for text in (CRASHING, FIXED))


@pytest.mark.parametrize(
    ("before", "after", "verdict"),
    [
        ({"rate": "0.3"}, {"rate": "0.3"}, "verified"),
        ({"rate": "0.3"}, {"rate": "0.30\n"}, "verified"),
        ({"rate": "0.3"}, {"rate": "0.5"}, "refuted"),
        ({}, {"rate": "0.5"}, "refuted"),
        ({"rate": "0.3"}, {}, "refuted"),
        ({"other.yaml": "a: 1"}, {"other.yaml": "a: 2"}, "unverified"),
        ({"README.md": "Old"}, {"README.md": "New"}, "verified"),
    ],
)
def test_a_file_that_is_changed_added_or_lacking(before, after, verdict, runner, tmp_path):
    write(tmp_path / "old", {"main.py": OLD, **before})
    write(tmp_path / "new", {"main.py": NEW, **after})
    done = cli("verify", "old", "new", cwd=tmp_path, runner=runner)
    assert f"\n{verdict} on cpu" in done.stdout


def test_a_revision_has_its_own_files_too(runner, tmp_path):
    commit_all(write(tmp_path, {"main.py": OLD, "rate": "0.3"}))
    write(tmp_path, {"main.py": NEW, "rate": "0.5"})
    done = cli("verify", "--against", "HEAD", ".", cwd=tmp_path, runner=runner)
    assert "\nrefuted on cpu: at step 1, the learning rate differs" in done.stdout
