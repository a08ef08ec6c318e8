"""The import table of docs/contributing.md."""

import ast
import re
import runpy
import sys
from fnmatch import fnmatch
from importlib.util import resolve_name

import pytest
from harness import ROOT

from safegrad.faults.registry import FOLDERS

# The plain data that both processes read.
DECLARATIONS = {
    "probe.protocol",
    "probe.vocabulary",
    "probe.torch_facts",
    "probe.saved_steps.format",
    "probe.comparing.format",
    "faults.registry",
    "faults.rule",
    "faults.*.rule",
}
WATCHING = {
    "probe.recording",
    "probe.log",
    "probe.tracing",
    "probe.observer",
    "probe.patches",
    "probe.peeking",
    "probe.places",
    "probe.torch_api",
}
# `watch()` and the pytest plugin run in the user's process.
LIVE = {
    *("probe.places", "probe.interruptions", "probe.hosts.live.watch", "probe.hosts.live.summary"),
    *("probe.saved_steps.store", "probe.saved_steps.recorder", "pytest"),
}
ALLOWED = {
    "cli": {"explain", "repair", "verification", "codemods", "analysis", "source", "typer", "rich", *LIVE},
    "explain": {"repair", "faults.diagnosis", "codemods", "analysis", "source"},
    "repair": {"faults.diagnosis", "verification", "codemods", "analysis", "source"},
    "faults": {"verification", "analysis", "source", *WATCHING, "probe.failures", "torch"},
    "verification": {"source"},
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


def is_among(name, modules):
    return any(fnmatch(f"{name}.", f"{module}.*") for module in modules)


def reached_from(*paths):
    """These files, and all of the package's that they import."""
    reached = list(paths)
    for path in reached:
        for name in imports(path):
            stems = [module.replace(".", "/") for module in (name, name.rpartition(".")[0])]
            files = [ROOT / f"{stem}{ending}" for stem in stems if stem for ending in (".py", "/__init__.py")]
            reached += [file for file in files if file.is_file() and file not in reached]
    return reached


def outside_packages(paths):
    return {name.partition(".")[0] for path in paths for name in imports(path)} - {*ALLOWED, *sys.stdlib_module_names}


def of_each_family(name):
    return [path for folder in FOLDERS for path in (ROOT / "faults" / folder).glob(name)]


IN_THE_USERS_PROCESS = reached_from(
    *sorted((ROOT / "probe").rglob("*.py")), *of_each_family("rule.py"), *of_each_family("detect.py")
)
each_file_in_the_users_process = pytest.mark.parametrize(
    "path", [ROOT / "__init__.py", *IN_THE_USERS_PROCESS], ids=lambda path: str(path.relative_to(ROOT))
)


@pytest.mark.parametrize("folder", ALLOWED)
def test_a_folder_imports_only_what_the_table_allows(folder):
    allowed = {folder, *ALLOWED[folder], *sys.stdlib_module_names, *(DECLARATIONS if folder != "source" else ())}
    found = {(path.name, name) for path in (ROOT / folder).rglob("*.py") for name in imports(path)}
    assert found
    assert {(file, name) for file, name in found if not is_among(name, allowed)} == set()


def test_every_family_is_registered_and_whole():
    assert {path.parent.name for path in ROOT.glob("faults/*/rule.py")} == set(FOLDERS)
    assert of_each_family("detect.py") == [ROOT / "faults" / folder / "detect.py" for folder in FOLDERS]


@pytest.mark.parametrize("folder", FOLDERS[FOLDERS.index("compiled") :])
def test_a_family_imports_no_other(folder):
    others = [f"faults.{other}" for other in FOLDERS if other != folder]
    found = {name for path in (ROOT / "faults" / folder).glob("*.py") for name in imports(path)}
    assert {name for name in found if is_among(name, others)} == set()


def test_the_probe_imports_no_family():
    found = {name for path in (ROOT / "probe").rglob("*.py") for name in imports(path)}
    assert {name for name in found if is_among(name, [f"faults.{folder}" for folder in FOLDERS])} == set()


def test_neither_the_declarations_nor_the_readings_bring_torch_into_the_cli():
    assert outside_packages(reached_from(ROOT / "faults" / "registry.py", *of_each_family("rule.py"))) == set()
    assert outside_packages(reached_from(*of_each_family("readings.py"))) <= {"pathspec"}


@pytest.mark.parametrize("folder", ["repair", "verification", "probe"])
def test_the_core_imports_no_family(folder):
    families = [f"faults.{family}" for family in FOLDERS]
    found = {(path.name, name) for path in (ROOT / folder).rglob("*.py") for name in imports(path)}
    assert {(file, name) for file, name in found if is_among(name, families)} == set()


def test_no_codemod_has_a_part_in_a_verdict():
    """The families' readings are the judge's too, though it is handed them and does not import them."""
    judging = reached_from(*(ROOT / "verification").rglob("*.py"), *of_each_family("readings.py"))
    assert ROOT / "faults" / "stale_graph" / "readings.py" in judging
    assert [path for path in judging if path.relative_to(ROOT).parts[0] == "codemods"] == []


def test_the_users_process_needs_only_torch():
    assert {path.relative_to(ROOT).parts[0] for path in IN_THE_USERS_PROCESS} == {"probe", "faults"}
    assert outside_packages(IN_THE_USERS_PROCESS) == {"torch"}


def test_watching_imports_neither_the_isolation_nor_a_host():
    watching = reached_from(ROOT / "probe" / "session.py", *of_each_family("detect.py"))
    assert ROOT / "probe" / "tracing" / "tracker.py" in watching
    assert [path for path in watching if {"isolation", "hosts"} & set(path.relative_to(ROOT).parts)] == []
    assert [path for path in watching if "os._exit" in path.read_text()] == []


def test_private_torch_modules_are_named_in_one_place():
    # A rule only quotes programs.
    code = [path for path in IN_THE_USERS_PROCESS if path.name != "rule.py"]
    users = {path.parent.name for path in code if re.search(r"torch\._(?!_)", path.read_text())}
    assert users == {"torch_api"}


@each_file_in_the_users_process
def test_the_probe_is_python_3_9(path):
    tree = ast.parse(path.read_text(), feature_version=(3, 9))
    # Python 3.9 evaluates `int | None` in an annotation, and fails, unless it is told not to.
    annotations = [getattr(node, field, None) for node in ast.walk(tree) for field in ("annotation", "returns")]
    has_union = any("|" in ast.unparse(annotation) for annotation in annotations if annotation)
    assert not has_union or "from __future__ import annotations" in path.read_text()


def test_the_build_finds_every_folder_of_the_table_and_no_other(monkeypatch):
    arguments = {}
    monkeypatch.chdir(ROOT)
    monkeypatch.setattr("setuptools.setup", arguments.update)
    runpy.run_path("setup.py")
    folders = {path.parent.relative_to(ROOT).parts for folder in ALLOWED for path in (ROOT / folder).rglob("*.py")}
    assert set(arguments["packages"]) == {"safegrad", *(".".join(["safegrad", *parts]) for parts in folders)}
