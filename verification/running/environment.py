"""The interpreter and the environment in which the user's program runs."""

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
CACHE_VARIABLES = (
    "TORCHINDUCTOR_CACHE_DIR",
    "TRITON_CACHE_DIR",
    "TORCH_EXTENSIONS_DIR",
    "TORCH_HOME",
    "HF_HOME",
    "HF_HUB_CACHE",
)
CACHES = ("torch", "torch_extensions", "huggingface", "matplotlib")
TRACKERS_OFF = {
    "WANDB_MODE": "disabled",
    "NEPTUNE_MODE": "debug",
    "CLEARML_OFFLINE_MODE": "1",
    "COMET_START_ONLINE": "0",
    "MLFLOW_TRACKING_URI": "sqlite:///mlflow.db",
}


def interpreter(given: str | None, command: tuple[str, ...], folder: Path) -> str:
    """`--python`, else the command's own, else the active environment's, else the one that runs safegrad."""
    first = _located(command[0], folder) if command else ""
    own = first if is_python(first) else _shebang(shutil.which(first))
    # A bare `python` that is not on the PATH names no interpreter in particular.
    own = own if own and (os.sep in own or shutil.which(own)) else None
    active = (
        Path(os.environ[name], "bin", "python") for name in ("VIRTUAL_ENV", "CONDA_PREFIX") if os.environ.get(name)
    )
    chosen = given or own or next((str(path) for path in active if path.exists()), sys.executable)
    found = shutil.which(chosen)
    if found is None:
        raise InputError(f"{chosen}: no such Python interpreter")
    return os.path.abspath(found)


def _located(word: str, folder: Path) -> str:
    return str(folder / word) if os.sep in word else word


def is_python(word: str) -> bool:
    return bool(PYTHON_NAME.fullmatch(os.path.basename(word)))


def _shebang(script: str | None) -> str | None:
    """The Python that a script such as `torchrun` or `pytest` names."""
    if script is None:
        return None
    with open(script, "rb") as stream:
        first = os.fsdecode(stream.readline(4096))
    return next((word for word in first[2:].split() if is_python(word)), None) if first.startswith("#!") else None


def python_arguments(command: tuple[str, ...], folder: Path, search_path: str) -> list[str] | None:
    """What would follow `python`, if the command is one that a fork can run: a script, or `-m` and a module."""
    if not is_python(command[0]):
        script = shutil.which(_located(command[0], folder), path=search_path)
        if script is None:
            raise InputError(f"{command[0]}: command not found")
        return [script, *command[1:]] if _shebang(script) else None
    arguments = [*command[2:]] if command[1:2] == ("-u",) else [*command[1:]]
    is_script = bool(arguments) and not arguments[0].startswith("-")
    return arguments if is_script or (arguments[:1] == ["-m"] and len(arguments) > 1) else None


def variables(python: str, device: str) -> dict[str, str]:
    inherited = {name: value for name, value in os.environ.items() if name != PLAN_VARIABLE}
    paths = [str(BOOT), *map(os.path.abspath, filter(None, inherited.get("PYTHONPATH", "").split(os.pathsep)))]
    defaults = {
        "PYTHONHASHSEED": "0",
        "CUBLAS_WORKSPACE_CONFIG": ":4096:8",
        "TORCHINDUCTOR_COMPILE_THREADS": "1",
        # Each run gets a temporary folder of its own, and compiled kernels should outlast it.
        "TORCHINDUCTOR_CACHE_DIR": os.path.join(tempfile.gettempdir(), f"torchinductor_{getpass.getuser()}"),
    }
    forced = {
        "PATH": os.pathsep.join([os.path.dirname(python), inherited.get("PATH", os.defpath)]),
        "PYTHONPATH": os.pathsep.join(paths),
        "PYTHONUNBUFFERED": "1",
        "MPLBACKEND": "Agg",
        # pytest's own importer would read test files past the patch.
        "PYTEST_ADDOPTS": f"{inherited.get('PYTEST_ADDOPTS', '')} --assert=plain -p {PYTEST_PLUGIN}",
    }
    return {
        **defaults,
        **inherited,
        **forced,
        **TRACKERS_OFF,
        **({"CUDA_VISIBLE_DEVICES": ""} if device == "cpu" else {}),
    }


def shared_folders(environment: dict[str, str], project: Path) -> list[str]:
    """Where a run really writes: devices, and the caches of compilers and downloads."""
    cache = Path(environment.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    named = [Path(environment[name]) for name in CACHE_VARIABLES if environment.get(name)]
    # The kernel can only allow a folder that exists.
    named[0].mkdir(parents=True, exist_ok=True)
    usual = [*(cache / name for name in CACHES), Path.home() / ".triton", Path.home() / ".nv"]
    caches = [path.resolve() for path in (*named, *usual) if path.is_dir()]
    return [*SYSTEM_FOLDERS, *(str(path) for path in caches if not project.is_relative_to(path))]
