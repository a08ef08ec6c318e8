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
# The repair cases that torch 2.0 cannot pass. Three need a newer API, and the others are declined or missed:
# see "Versions" in docs/reference/runs.md.
BEYOND_TORCH_2_0 = (
    "under autocast and a scaler, with accumulation",
    "a write beside a selective checkpoint",
    "a write inside a checkpoint that is not reentrant",
    "a write at which a checkpoint stops recomputing",
    "a checkpoint that is not reentrant, and scales its input",
    "a slice raised to the power of another",
    "a captured buffer filled under grad",
    "weights copied into a wider layer",
    "rows that a loop scales",
    "a matrix filled under vmap",
    "a slice taken under no_grad and then added to",
    "a sequence that is all padding",
    "the logarithm of a softmax, picked by label",
    "a buffer with a place for each step",
    "unscaling after the clipping",
)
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


def sample(torch_version: str) -> list[str]:
    from harness import eager_repairs

    left_out = BEYOND_TORCH_2_0 if torch_version.startswith("2.0.") else ()
    names = [case.id for case in eager_repairs() if case.id not in left_out]
    repairs = [f"test_repairs.py::test_the_patch_trains_as_was_meant[{name}]" for name in names]
    return [f"tests/integration/{test}" for test in (*repairs, *TESTS)]


def main() -> int:
    rows = ["| Python | torch | Result |", "|---|---|---|"]
    status = 0
    for python in sys.argv[1:] or interpreters():
        versions = subprocess.check_output([python, "-c", VERSIONS], text=True).split()
        options = ("--quiet", "--numprocesses=logical", "--maxprocesses=4", f"--project-python={python}")
        command = [sys.executable, "-m", "pytest", *options, *sample(versions[1])]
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
