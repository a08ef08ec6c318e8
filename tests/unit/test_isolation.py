"""The rules by which a run is confined, apart from any run."""

import pytest
from harness import write

from safegrad.probe.isolation import addresses, sandboxes
from safegrad.probe.isolation.unconfined import refused_part
from safegrad.probe.isolation.writable import existing_entries
from safegrad.probe.protocol import PLAN_VARIABLE
from safegrad.verification.running import environment

FILES = {
    "bin/torchrun": "#!/usr/bin/env python3\n",
    "bin/rm": "\x7fELF",
    "launch.sh": """\
#!/bin/bash
set -euo pipefail  # it's strict
cd "$(dirname "$0")"
export PYTHON=${PYTHON:-python3}
for seed in 1 2; do
  if [ "$seed" -gt $((0 + 1)) ]; then echo "a > b; rm x" >&2; fi
  CUDA_VISIBLE_DEVICES=0 $PYTHON train.py --seed $seed \\
    --name "$(date +%s)" 2>&1 > /dev/null
done
""",
    "clean.sh": "#!/bin/sh\npython train.py\nrm -rf runs\n",
    "again.sh": "sh again.sh\n",
}
COMMANDS = {
    "torchrun --nproc-per-node 2 train.py": None,
    "OMP_NUM_THREADS=1 timeout 5m python -m app | grep loss": None,
    "x86_64-linux-gnu-g++-12 -shared k.cpp -o k.so": None,
    "git rev-parse HEAD 2>/dev/null": None,
    "./launch.sh": None,
    "bash -e launch.sh": None,
    "rm -rf bin": "rm -rf bin",
    "curl -u me:password x": "curl -u ...",
    "python -I launch.sh": "python -I launch.sh",
    "PYTHONPATH=. torchrun": "torchrun",
    "env -i python": "python",
    "true && env A=1 rm x": "rm ...",
    "echo $(rm x)": "rm ...",
    'echo "`rm x`"': "rm ...",
    "python train.py >log.txt": "... > log.txt",
    "python train.py 2>> log.txt": "... 2>> log.txt",
    "python train.py &> log.txt": "... &> log.txt",
    "python train.py | tee log.txt": "tee ...",
    "git clean -fdx": "git ...",
    "./clean.sh": "rm -rf ...",
    ". ./clean.sh": "rm -rf ...",
    "bash -lc 'rm x'": "rm ...",
    "cat clean.sh | sh": "sh",
    "$UNSET x": "'$UNSET' ...",
    "sh again.sh": "a script that runs itself",
}


@pytest.mark.parametrize("text", COMMANDS)
def test_what_may_start_where_nothing_confines_it(text, tmp_path):
    write(tmp_path, FILES)
    for name in FILES:
        (tmp_path / name).chmod(0o755)
    variables = {"PATH": str(tmp_path / "bin"), "PYTHONPATH": str(environment.BOOT), PLAN_VARIABLE: "plan"}
    assert refused_part(["sh", "-c", text], variables, str(tmp_path)) == COMMANDS[text]


@pytest.mark.parametrize("host", ["localhost", "", "127.0.0.9", "::1", "::ffff:127.0.0.1", "0.0.0.0"])
def test_an_address_of_this_machine(host):
    assert addresses.is_this_machine(host)


@pytest.mark.parametrize("host", ["hub.invalid", "203.0.113.5", "224.0.0.251", "255.255.255.255", "<broadcast>"])
def test_an_address_of_another_machine(host):
    assert not addresses.is_this_machine(host)


def test_a_folder_stands_for_its_files_once_there_are_too_many(tmp_path):
    write(tmp_path, dict.fromkeys(["a", "many/1", "many/2", "many/3", "own/1"], ""))

    def covering(most):
        paths = existing_entries([str(tmp_path)], [str(tmp_path / "own")], most)
        return sorted(path.removeprefix(f"{tmp_path}/") for path in paths)

    assert covering(9) == ["a", "many/1", "many/2", "many/3"]
    assert covering(3) == ["a", "many"]


def test_seatbelts_profile_denies_what_a_cache_holds_after_allowing_the_cache(tmp_path):
    write(tmp_path, {'a"b': ""})
    assert sandboxes.seatbelt_profile(["/scratch"], [str(tmp_path)], allows_network=True).splitlines()[2:] == [
        "(deny file-write*)",
        '(allow file-write* (subpath "/scratch"))',
        f'(allow file-write* (subpath "{tmp_path}"))',
        f'(deny file-write* (subpath "{tmp_path}/a\\"b"))',
    ]


def test_hub_clients_are_offline_unless_the_network_is_allowed(monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "0")
    assert environment.variables("python", "cpu", allows_network=False)["HF_HUB_OFFLINE"] == "1"
    assert environment.variables("python", "cpu", allows_network=True)["HF_HUB_OFFLINE"] == "0"


def test_the_users_compiled_kernels_are_out_of_reach(monkeypatch, tmp_path):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    variables = environment.variables("python", "cpu", allows_network=False)
    folders = [*environment.compiler_folders(variables), *environment.caches(variables, tmp_path / "project")]
    assert variables["TRITON_CACHE_DIR"] in folders and str(tmp_path) not in folders
