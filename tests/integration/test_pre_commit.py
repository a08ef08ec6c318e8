"""The hooks, under the real pre-commit, from a git URL."""

import os
import sys
from pathlib import Path

import pytest
import yaml
from harness import ROOT, python, write
from nbformat import v4, writes
from surface import FAULTY, MENDED, commit_all

MANIFEST = ROOT / ".pre-commit-hooks.yaml"


@pytest.fixture
def run_hook(tmp_path):
    hooks = write(tmp_path / "hooks", {MANIFEST.name: MANIFEST.read_text()})
    config = {"repos": [{"repo": hooks.as_uri(), "rev": commit_all(hooks), "hooks": [{"id": "safegrad-check"}]}]}
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    environment = {**os.environ, "PATH": path, "PRE_COMMIT_HOME": str(tmp_path / "cache")}

    def run(files):
        project = write(tmp_path / "project", {".pre-commit-config.yaml": yaml.dump(config), **files})
        for script in project.glob("bin/*"):
            script.chmod(0o755)
        commit_all(project)
        return python("-m", "pre_commit", "run", "--all-files", "--verbose", cwd=project, env=environment)

    return run


def test_a_fault_in_a_module_a_script_or_a_notebook_fails_the_hook(run_hook):
    notebook = writes(v4.new_notebook(cells=[v4.new_code_cell(FAULTY)]))
    done = run_hook({"a b.py": FAULTY, "bin/train": "#!/usr/bin/env python\n" + FAULTY, "c.ipynb": notebook})
    assert done.returncode == 1
    assert all(f"SG101 {place}" in done.stdout for place in ("a b.py:5", "bin/train:6", "c.ipynb:cell 1:5"))


def test_clean_excluded_and_other_files_pass(run_hook):
    settings = "[tool.safegrad]\nexclude = ['old']\n"
    done = run_hook(
        {"a.py": MENDED, "old/b.py": FAULTY, "app.wsgi": "", "bin/run": "#!/bin/sh\nfi\n", "pyproject.toml": settings}
    )
    assert done.returncode == 0 and "no fault in the source of 1 file" in done.stdout


def test_the_isolated_hook_differs_only_in_its_environment():
    system, isolated = yaml.safe_load(MANIFEST.read_text())
    assert {key for key in system | isolated if system.get(key) != isolated.get(key)} == {
        "id",
        "description",
        "language",
    }
    assert isolated["language"] == "python"
