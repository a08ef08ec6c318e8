"""Runs a sample of the tests with other Pythons and torches as the project's, and prints a table for the docs.

Takes the paths of interpreters. Without any, micromamba installs the oldest and the newest from conda-forge.
"""

import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
sys.path.insert(0, str(ROOT / "tests"))
ENVIRONMENTS = {
    "oldest": ("python=3.9", "pytorch-cpu=2.0", "numpy<2"),
    "newest-torch": ("python=3.13", "pytorch-cpu", "numpy"),
    "newest-python": ("python=3.14", "pytorch-cpu", "numpy"),
}
VERSIONS = "import platform, torch; print(platform.python_version(), torch.__version__)"
EVERY = 5  # of the repair cases that compile nothing
TESTS = (
    "test_file_layer.py",
    "test_snapshots.py::test_the_reference_has_the_values_that_were_saved",
    "test_threads_and_processes.py::test_a_fault_is_repaired_wherever_training_runs",
    "test_devices.py::test_it_runs_on_the_cpu_and_the_verdict_says_so",
    "test_devices.py::test_a_move_copies_exactly_when_cuda_does[stand-in]",
)


def interpreters() -> Iterator[str]:
    for name, packages in ENVIRONMENTS.items():
        prefix = ROOT / "build" / "versions" / name
        if not prefix.exists():
            options = ("--yes", "--quiet", "--prefix", str(prefix), "--channel", "conda-forge")
            subprocess.run(["micromamba", "create", *options, *packages], check=True)
        yield str(prefix / "bin" / "python")


def sample() -> list[str]:
    from harness import eager_repairs

    repairs = [f"test_repairs.py::test_the_patch_trains_as_was_meant[{case.id}]" for case in eager_repairs()[::EVERY]]
    return [f"tests/integration/{test}" for test in (*repairs, *TESTS)]


def main() -> int:
    rows = ["| Python | torch | Result |", "|---|---|---|"]
    status = 0
    for python in sys.argv[1:] or interpreters():
        versions = subprocess.check_output([python, "-c", VERSIONS], text=True).split()
        options = ("--quiet", "--numprocesses=logical", "--maxprocesses=4", f"--project-python={python}")
        command = [sys.executable, "-m", "pytest", *options, *sample()]
        done = subprocess.run(command, cwd=ROOT, stdout=subprocess.PIPE, text=True)
        if done.returncode:
            print(done.stdout, file=sys.stderr)
            status = 1
        summary, _, _ = done.stdout.strip().splitlines()[-1].partition(" in ")
        rows.append(f"| {' | '.join(versions)} | {summary} |")
    print("\n".join(rows))
    return status


if __name__ == "__main__":
    sys.exit(main())
