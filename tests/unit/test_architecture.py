"""The import table of docs/architecture.md."""

import ast
import re
import sys
import tomllib
from importlib.util import resolve_name

import pytest
from harness import ROOT

ALLOWED = {
    "cli": {"repair", "verification", "codemods", "analysis", "source", "typer"},
    "repair": {"verification", "codemods", "analysis", "source", "probe.record"},
    "verification": {"probe.record", "source"},
    "codemods": {"analysis", "source", "libcst"},
    "analysis": {"source"},
    "source": {"pathspec"},
    "probe": {"torch"},
}


def imports(path):
    package = ".".join(["safegrad", *path.parent.relative_to(ROOT).parts])
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{module}.{alias.name}".removeprefix("safegrad.") for alias in node.names)


@pytest.mark.parametrize("folder", ALLOWED)
def test_a_folder_imports_only_what_the_table_allows(folder):
    allowed = tuple(f"{name}." for name in (folder, *ALLOWED[folder], *sys.stdlib_module_names))
    found = {(path.name, name) for path in (ROOT / folder).rglob("*.py") for name in imports(path)}
    assert found
    assert {(file, name) for file, name in found if not f"{name}.".startswith(allowed)} == set()


def test_the_record_format_does_not_bring_torch_into_the_cli():
    assert {name.partition(".")[0] for name in imports(ROOT / "probe" / "record.py")} <= sys.stdlib_module_names


def test_private_torch_modules_are_named_in_one_file():
    users = {path.name for path in (ROOT / "probe").rglob("*.py") if re.search(r"torch\._(?!_)", path.read_text())}
    assert users == {"internals.py"}


@pytest.mark.parametrize("path", sorted((ROOT / "probe").rglob("*.py")), ids=lambda path: path.name)
def test_the_probe_is_python_3_9(path):
    assert ast.parse(path.read_text(), feature_version=(3, 9)).body


def test_every_package_is_installed():
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["packages"]
    found = {path.parent.relative_to(ROOT).parts for folder in ALLOWED for path in (ROOT / folder).rglob("*.py")}
    assert set(listed) == {"safegrad", *(".".join(["safegrad", *parts]) for parts in found)}
