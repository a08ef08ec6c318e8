"""Follows the guides as a new user would, with the last commit installed from a wheel and from a git URL.

    python bench/fresh_install.py [wheel] [git]

Each gets a new environment outside the checkout, which takes as much disk as torch does. The examples first run with
nothing but torch, safegrad and pytest, and those of the frameworks after these are installed. Exits 1 on a difference.
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
sys.path.insert(0, str(ROOT / "tests"))
TORCH = "torch==2.13.0"
FRAMEWORKS = ("transformers", "accelerate", "lightning")


def pip(programs: Path, command: str, *arguments: str | Path) -> None:
    options = ("--quiet", "--disable-pip-version-check")
    subprocess.run([programs / "python", "-m", "pip", command, *options, *arguments], cwd=programs, check=True)


def wheel(programs: Path, folder: Path) -> str:
    """Built in a clone, since setuptools would pack whatever an earlier build has left in `build/`."""
    subprocess.run(["git", "clone", "--quiet", ROOT, folder / "clone"], check=True)
    pip(programs, "wheel", "--no-deps", "--wheel-dir", folder / "dist", folder / "clone")
    [built] = (folder / "dist").glob("*.whl")
    return str(built)


def git_url(programs: Path, folder: Path) -> str:
    commit = subprocess.check_output(["git", "rev-parse", "HEAD"], cwd=ROOT, text=True).strip()
    return f"git+{ROOT.as_uri()}@{commit}"


SOURCES = {"wheel": wheel, "git": git_url}


def follow(programs: Path, with_frameworks: bool) -> int:
    """The number of examples that print something else than their page shows."""
    from guides import examples, first_difference

    failures = 0
    for example in examples():
        if example.needs_framework == with_frameworks:
            with tempfile.TemporaryDirectory() as scratch:
                difference = first_difference(example, programs, Path(scratch))
            print(f"  {example.name}: " + (f"DIFFERS\n{difference}" if difference else "as shown"), flush=True)
            failures += difference is not None
    return failures


def install_and_follow(source: str, folder: Path) -> int:
    print(f"{source}: installing {TORCH} and safegrad", flush=True)
    subprocess.run([sys.executable, "-m", "venv", folder / "venv"], check=True)
    programs = folder / "venv" / "bin"
    pip(programs, "install", TORCH)
    pip(programs, "install", SOURCES[source](programs, folder), "pytest")
    failures = follow(programs, with_frameworks=False)
    print(f"{source}: installing {', '.join(FRAMEWORKS)}", flush=True)
    pip(programs, "install", TORCH, *FRAMEWORKS)
    return failures + follow(programs, with_frameworks=True)


def main() -> int:
    sources = sys.argv[1:] or list(SOURCES)
    if not set(sources) <= set(SOURCES):
        sys.exit(__doc__)
    # Any of these would lead an example to the checkout's safegrad, or to another interpreter.
    for variable in ("PYTHONPATH", "VIRTUAL_ENV", "CONDA_PREFIX"):
        os.environ.pop(variable, None)
    failures = 0
    for source in sources:
        with tempfile.TemporaryDirectory(prefix="safegrad-fresh-") as folder:
            failures += install_and_follow(source, Path(folder))
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())
