"""Follows the examples of the README and of docs/guides/ as a user would. Needs only the standard library.

An example starts in a `console` block, with `$ cd examples/NAME`, or later on a page with `$ cd ../NAME`. It has every
command up to the next `cd`, and runs in a fresh copy of that folder. The lines below a command are what it prints, on
stdout and stderr together:

- `...` on a line of its own stands for any lines, or none. Within a line, it stands for any text.
- A command with `...` in it is one that an earlier command has printed, such as `fix --from` with its folder.
- `$ echo $?` shows the exit code of the command before it.
"""

import os
import re
import shutil
import subprocess
from dataclasses import dataclass, field
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs" / "guides").glob("*.md"))]
FRAMEWORKS = re.compile(r"^(import|from) (lightning|transformers|accelerate)\b", re.MULTILINE)
# What earlier use of an example may have left in the checkout.
LEFTOVERS = shutil.ignore_patterns("__pycache__", ".*")


@dataclass(frozen=True)
class Example:
    page: Path
    folder: Path
    commands: list[tuple[str, str]] = field(default_factory=list)  # each with the output that the page shows

    @property
    def name(self):
        return f"{self.page.stem}-{self.folder.name}"

    @property
    def needs_framework(self):
        return any(FRAMEWORKS.search(path.read_text()) for path in self.folder.rglob("*.py"))


def examples_of(page):
    found = []
    for block in re.findall(r"^```console\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL):
        before, *parts = re.split(r"^\$ (.*)\n", block, flags=re.MULTILINE)
        assert not before, f"{page.name}: a console block starts with a command"
        for command, shown in zip(parts[::2], parts[1::2], strict=True):
            if command.startswith("cd "):
                folder = ((found[-1].folder if found else ROOT) / command.removeprefix("cd ")).resolve()
                assert folder.parent == ROOT / "examples" and folder.is_dir(), f"{page.name}: `{command}` fails"
                found.append(Example(page, folder))
            else:
                assert found, f"{page.name}: the first command is `cd examples/NAME`"
                found[-1].commands.append((command, shown))
    return found


def examples():
    return [example for page in PAGES for example in examples_of(page)]


def _pattern(line):
    return ".*".join(map(re.escape, line.split("...")))


def shows(shown, printed):
    lines = (r"(?:.*\n)*" if line == "..." else _pattern(line) + " *\n" for line in shown.splitlines())
    return re.fullmatch("".join(lines), printed) is not None


def first_difference(example, programs, scratch):
    """Runs the example in `scratch`, with the commands in the folder `programs`. None if all is as the page says."""
    folder = shutil.copytree(example.folder, scratch / example.folder.name, ignore=LEFTOVERS)
    environment = {
        **{name: value for name, value in os.environ.items() if not name.startswith("PYTEST_")},
        "PATH": f"{programs}{os.pathsep}{os.environ['PATH']}",
        "XDG_CACHE_HOME": str(scratch / "cache"),
        "CUDA_VISIBLE_DEVICES": "",
        "PYTHONUNBUFFERED": "1",
    }
    transcript, status = "", 0
    for command, shown in example.commands:
        if "..." in command:
            if not (copied := re.search(_pattern(command), transcript)):
                return f"`{command}` was not printed:\n{transcript}"
            command = copied[0]
        done = subprocess.run(
            ["bash", "-c", f"(exit {status}); {command}"],
            cwd=folder,
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            timeout=900,
        )
        printed, status = done.stdout, done.returncode
        transcript += printed
        if not shows(shown, printed):
            return f"$ {command}\n--- {example.page.name} shows\n{shown}--- but it prints\n{printed}"
    return None
