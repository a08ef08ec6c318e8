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
KERNEL_CACHES = ("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "CUDA_CACHE_PATH", "TORCH_EXTENSIONS_DIR")
# For each variable that names a library's home: where that is by default, and its caches. People keep more there.
HOMES = {
    "HF_HOME": ("huggingface", ("assets", "datasets", "evaluate", "hub", "metrics", "modules", "xet")),
    "TORCH_HOME": ("torch", ("hub", "kernels")),
}
NAMED_CACHES = ("HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE", "HF_DATASETS_CACHE", "HF_XET_CACHE", "TRANSFORMERS_CACHE")
# Offline, a client loads what is cached at once. Online, it would first try the network again and again.
HUBS_OFFLINE: dict[str, str] = dict.fromkeys(
    ("HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE", "HF_DATASETS_OFFLINE", "HF_EVALUATE_OFFLINE"), "1"
)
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


def variables(python: str, device: str, allows_network: bool) -> dict[str, str]:
    inherited = {name: value for name, value in os.environ.items() if name != PLAN_VARIABLE}
    # A run starts in the program's folder, where a relative path would mean something else.
    inherited_paths = filter(None, inherited.get("PYTHONPATH", "").split(os.pathsep))
    paths = [str(BOOT), *map(os.path.abspath, inherited_paths)]

    defaults = {
        "PYTHONHASHSEED": "0",
        # cuBLAS is deterministic only with a fixed workspace.
        "CUBLAS_WORKSPACE_CONFIG": ":4096:8",
        "TORCHINDUCTOR_COMPILE_THREADS": "1",
        # `git status` would refresh the index.
        "GIT_OPTIONAL_LOCKS": "0",
    }
    forced = {
        "PATH": os.pathsep.join([os.path.dirname(python), inherited.get("PATH", os.defpath)]),
        "PYTHONPATH": os.pathsep.join(paths),
        "PYTHONUNBUFFERED": "1",
        "MPLBACKEND": "Agg",
        # pytest's own importer would read test files past the patch.
        "PYTEST_ADDOPTS": f"{inherited.get('PYTEST_ADDOPTS', '')} --assert=plain -p {PYTEST_PLUGIN}",
    }
    environment = {**defaults, **inherited, **forced, **TRACKERS_OFF, **_kernel_caches(inherited)}
    if not allows_network:
        environment.update(HUBS_OFFLINE)
    if device == "cpu":
        environment["CUDA_VISIBLE_DEVICES"] = ""
    return environment


def usual_kernels() -> Path:
    return Path(tempfile.gettempdir(), f"torchinductor_{getpass.getuser()}")


def _kernel_caches(environment: dict[str, str]) -> dict[str, str]:
    """Compilers rewrite their files, so they get folders of safegrad's own. These outlast the runs."""
    caches = {}
    for name in KERNEL_CACHES:
        users = Path(environment.get(name) or usual_kernels())
        caches[name] = os.path.realpath(users / "safegrad" / name.lower())
    return caches


def compiler_folders(environment: dict[str, str]) -> list[str]:
    """Makes them, since the operating system can only allow a folder that exists."""
    folders = [environment[name] for name in KERNEL_CACHES]
    for folder in folders:
        with contextlib.suppress(OSError):
            os.makedirs(folder, exist_ok=True)
    return folders


def caches(environment: dict[str, str], project: Path) -> list[str]:
    """The folders that a run may really add to, so that the next one need not download or compute the same."""
    usual = Path(environment.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    named = [project / environment[name] for name in NAMED_CACHES if environment.get(name)]
    folders = [folder for folder in (*named, usual / "matplotlib") if folder.is_dir()]
    for variable, (default, names) in HOMES.items():
        home = project / (environment.get(variable) or usual / default)
        if home.is_dir():
            folders += [home / name for name in names]

    resolved = [folder.resolve() for folder in folders]
    # In a cache that holds the project, each new file of the program's would be real.
    return [str(folder) for folder in resolved if not project.is_relative_to(folder)]
