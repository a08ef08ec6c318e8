"""The manual is true: its examples print what it shows, its links lead somewhere, and it leaves out no name."""

import re
import sys
from pathlib import Path

import pytest
import typer.main
from guides import ROOT, Example, examples, first_difference, shows

import safegrad
from safegrad.cli.commands import application
from safegrad.verification.readings.names import MEANINGS

PROGRAMS = Path(sys.executable).parent
EXAMPLES = [
    pytest.param(example, id=example.name, marks=[pytest.mark.launcher] if example.needs_framework else [])
    for example in examples()
]


@pytest.mark.parametrize("example", EXAMPLES)
def test_an_example_prints_what_its_page_shows(example, tmp_path):
    assert example.commands
    difference = first_difference(example, PROGRAMS, tmp_path)
    assert difference is None, difference


def test_each_example_has_a_page():
    assert {example.folder for example in examples()} == {path.parent for path in ROOT.glob("examples/*/[!.]*.*")}


@pytest.mark.parametrize(
    ("shown", "is_true"),
    [
        ("a 1\nb\n", True),
        ("a ...\n...\nb\n...\n", True),
        ("a 1\n", False),
        ("a ...\n", False),
        ("...\nb\na 1\n", False),
        ("a .\nb\n", False),
        ("", False),
    ],
)
def test_only_dots_stand_for_other_text(shown, is_true):
    assert shows(shown, "a 1\nb\n") == is_true


def test_a_page_that_shows_something_else_is_caught(tmp_path):
    commands = [("echo try: exit 3", "try: ...\n"), ("exit ...", ""), ("echo $?", "0\n")]
    difference = first_difference(
        Example(ROOT / "README.md", ROOT / "examples" / "inplace", commands), PROGRAMS, tmp_path
    )
    assert difference.endswith("shows\n0\n--- but it prints\n3\n")


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_every_link_leads_somewhere():
    broken = []
    for page in (*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")):
        prose = re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)
        for path, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", prose):
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.name}: {path}#{anchor}")
    assert broken == []


def test_the_reference_has_every_command_flag_reading_and_public_name():
    reference = "".join(path.read_text() for path in ROOT.glob("docs/reference/*.md"))
    commands = typer.main.get_command(application([])).commands
    flags = [flag for command in commands.values() for option in command.params for flag in option.opts]
    # IPython calls the two that load and unload the extension.
    public = [name for name in safegrad.__all__ if "ipython" not in name]
    names = [*commands, *(flag[2:] for flag in flags if flag.startswith("--")), *MEANINGS, *public]
    assert [name for name in names if not re.search(rf"(`|--|\.|prefer ){name}[` (]", reference)] == []
