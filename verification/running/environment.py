"""The interpreter and the environment in which the user's program runs."""

import contextlib
import getpass
import os
import re
import shutil
import sys
import tempfile
from pathlib import Path

from ...probe.protocol import PLAN_VARIABLE
from ...source.errors import InputError

BOOT = Path(__file__).resolve().parents[2] / "probe" / "hosts" / "boot"
PYTEST_PLUGIN = "safegrad_probe.probe.hosts.pytest_hooks"
PYTHON_NAME = re.compile(r"python[\d.]*")
SYSTEM_FOLDERS = ("/dev", "/proc")
KERNEL_CACHES = ("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "CUDA_CACHE_PATH", "TORCH_EXTENSIONS_DIR")
DOWNLOAD_CACHES = ("TORCH_HOME", "HF_HOME", "HF_HUB_CACHE")
CACHES = ("torch", "torch_extensions", "huggingface", "matplotlib")
# Experiment trackers would report each of safegrad's runs to the user's account.
TRACKERS_OFF = {
    "WANDB_MODE": "disabled",
    "NEPTUNE_MODE": "debug",
    "CLEARML_OFFLINE_MODE": "1",
    "COMET_START_ONLINE": "0",
    "MLFLOW_TRACKING_URI": "sqlite:///mlflow.db",
}
SHEBANG_BYTES = 4096  # a command may be a binary, whose first line has no end in sight


def interpreter(given: str | None, command: tuple[str, ...], folder: Path) -> str:
    """`--python`, else the command's own, else the active environment's, else the one that runs safegrad."""
    own = _interpreter_of(command, folder)
    chosen = given or own or _active_interpreter()
    found = shutil.which(chosen)
    if found is None:
        raise InputError(f"{chosen}: no such Python interpreter")
    return os.path.abspath(found)


def _interpreter_of(command: tuple[str, ...], folder: Path) -> str | None:
    if not command:
        return None
    first = _located(command[0], folder)
    python = first if is_python(first) else _shebang(shutil.which(first))
    # A bare `python` that is not on the PATH names no interpreter in particular.
    if python and (os.sep in python or shutil.which(python)):
        return python
    return None


def _active_interpreter() -> str:
    for variable in ("VIRTUAL_ENV", "CONDA_PREFIX"):
        prefix = os.environ.get(variable)
        if not prefix:
            continue
        python = Path(prefix, "bin", "python")
        if python.exists():
            return str(python)
    return sys.executable


def _located(word: str, folder: Path) -> str:
    return str(folder / word) if os.sep in word else word


def is_python(word: str) -> bool:
    return bool(PYTHON_NAME.fullmatch(os.path.basename(word)))


def _shebang(script: str | None) -> str | None:
    """The Python that a script such as `torchrun` or `pytest` names."""
    if script is None:
        return None
    with open(script, "rb") as stream:
        first_line = os.fsdecode(stream.readline(SHEBANG_BYTES))
    if not first_line.startswith("#!"):
        return None
    return next(filter(is_python, first_line.removeprefix("#!").split()), None)


def python_arguments(command: tuple[str, ...], folder: Path, search_path: str) -> list[str] | None:
    """What would follow `python`, if the command is one that a fork can run: a script, or `-m` and a module."""
    if not is_python(command[0]):
        script = shutil.which(_located(command[0], folder), path=search_path)
        if script is None:
            raise InputError(f"{command[0]}: command not found")
        return [script, *command[1:]] if _shebang(script) else None

    arguments = list(command[1:])
    if arguments[:1] == ["-u"]:
        # Every run is unbuffered anyway.
        del arguments[0]
    is_script = bool(arguments) and not arguments[0].startswith("-")
    is_module = len(arguments) > 1 and arguments[0] == "-m"
    return arguments if is_script or is_module else None


def variables(python: str, device: str) -> dict[str, str]:
    inherited = {name: value for name, value in os.environ.items() if name != PLAN_VARIABLE}
    # A run starts in the program's folder, where a relative path would mean something else.
    inherited_paths = filter(None, inherited.get("PYTHONPATH", "").split(os.pathsep))
    paths = [str(BOOT), *map(os.path.abspath, inherited_paths)]
    kernels = os.path.join(tempfile.gettempdir(), f"torchinductor_{getpass.getuser()}")

    defaults = {
        "PYTHONHASHSEED": "0",
        # cuBLAS is deterministic only with a fixed workspace.
        "CUBLAS_WORKSPACE_CONFIG": ":4096:8",
        "TORCHINDUCTOR_COMPILE_THREADS": "1",
        # Each run gets a temporary folder of its own, and compiled kernels should outlast it.
        "TORCHINDUCTOR_CACHE_DIR": kernels,
        **_first_caches(inherited, kernels),
    }
    forced = {
        "PATH": os.pathsep.join([os.path.dirname(python), inherited.get("PATH", os.defpath)]),
        "PYTHONPATH": os.pathsep.join(paths),
        "PYTHONUNBUFFERED": "1",
        "MPLBACKEND": "Agg",
        # pytest's own importer would read test files past the patch.
        "PYTEST_ADDOPTS": f"{inherited.get('PYTEST_ADDOPTS', '')} --assert=plain -p {PYTEST_PLUGIN}",
    }
    environment = {**defaults, **inherited, **forced, **TRACKERS_OFF}
    if device == "cpu":
        environment["CUDA_VISIBLE_DEVICES"] = ""
    return environment


def _first_caches(environment: dict[str, str], kernels: str) -> dict[str, str]:
    """Compilers write past the redirection, and a run may not create their usual folders in the user's home."""
    usual = {
        "TRITON_CACHE_DIR": Path(environment.get("TRITON_HOME") or Path.home(), ".triton"),
        "CUDA_CACHE_PATH": Path.home() / ".nv",
        "TORCH_EXTENSIONS_DIR": _cache_home(environment) / "torch_extensions",
    }
    return {name: os.path.join(kernels, name.lower()) for name, folder in usual.items() if not folder.is_dir()}


def _cache_home(environment: dict[str, str]) -> Path:
    return Path(environment.get("XDG_CACHE_HOME") or Path.home() / ".cache")


def shared_folders(environment: dict[str, str], project: Path) -> list[str]:
    """Where a run really writes: devices, and the caches of compilers and downloads."""
    named = [project / environment[name] for name in (*KERNEL_CACHES, *DOWNLOAD_CACHES) if environment.get(name)]
    for name in KERNEL_CACHES:
        # The operating system can only allow a folder that exists.
        if environment.get(name):
            with contextlib.suppress(OSError):
                (project / environment[name]).mkdir(parents=True, exist_ok=True)
    usual = [_cache_home(environment) / name for name in CACHES]
    usual += [Path(environment.get("TRITON_HOME") or Path.home(), ".triton"), Path.home() / ".nv"]

    caches = [path.resolve() for path in (*named, *usual) if path.is_dir()]
    # A cache that holds the project would let a run write to the project.
    beside_project = [str(path) for path in caches if not project.is_relative_to(path)]
    return [*SYSTEM_FOLDERS, *beside_project]
