"""Libraries that read a function's bytecode or source work in an observed run as they do without safegrad."""

import pytest
from harness import CRASHING, FIXED, PRELUDE, repair, write

from safegrad.source.discovery import load
from safegrad.verification.running.runs import Horizon, Program, Setup

KERNELS = """\
def double(x):
    return x * 2
def scaling(factor):
    def scale(x):
        return sum([x * factor for _ in range(1)])
    return scale
up, down = (lambda x: x + 1), (lambda x: x - 1)
adding = lambda y: lambda x: x + y
"""
# It refuses what numba would: a global that it does not know.
COMPILER = """\
import dis, types
def compiled(function):
    code = function.__code__
    assert not [name for name in code.co_names if "safegrad" in name]
    return types.FunctionType(code, function.__globals__, closure=function.__closure__)
"""
NUMBA = """\
import numba
from numba import njit as quick
from kernels import double, down, scaling
@quick
def plus(x):
    return doubled(x) + 1
@numba.extending.register_jitable
def helper(x):
    return x if x > 0 else -x
@numba.vectorize(["float64(float64)"], target="cuda")
def positive(x):
    return helper(x)
doubled = quick(double)
print(plus(3), quick(down)(3), quick(scaling(5))(3), positive(-3.0))
"""
PICKLING = """\
import subprocess, sys, {0}
offset = 4
def shifted(x):
    for _ in range(2):
        x += offset
    return x
loading = "import pickle, sys; print(pickle.load(sys.stdin.buffer)(3))"
# `-E` starts it without the probe.
subprocess.run([sys.executable, "-E", "-c", loading], input={0}.dumps(lambda x: shifted(x) if x else 0, **{1}))
"""
SCRIPTED = """\
import inspect, torch
from kernels import double
@torch.jit.script
def plus(x: torch.Tensor):
    return double(x) + 1
print(plus(torch.ones(())).item(), inspect.getsource(double).split()[-3:])
"""


@pytest.fixture
def observed(runner, tmp_path):
    """A function from a program to the last line that it prints, with every rewrite of the probe's."""

    def run(text):
        sources, _ = load([write(tmp_path, {"main.py": text, "kernels.py": KERNELS, "compiler.py": COMPILER})])
        program = Program(("python", "main.py"), tmp_path, cuda_on_cpu=True)
        done = runner.run(program, sources, Setup(Horizon(), frozenset({"snapshot"})))
        assert done.succeeded, done.output
        return done.output.splitlines()[-1]

    return run


def test_a_compiler_gets_the_plain_code_of_the_very_function(observed):
    functions = "double, scaling(5), up, down, adding(7)"
    text = f"from compiler import compiled\nfrom kernels import *\nprint([compiled(f)(3) for f in ({functions})])\n"
    assert observed(text) == "[6, 15, 4, 2, 10]"


def test_numba_kernels_compile_however_they_are_made(observed):
    pytest.importorskip("numba")
    assert observed(NUMBA) == "7 2 15 3.0"


@pytest.mark.parametrize(("pickler", "options"), [("cloudpickle", {}), ("dill", {"recurse": True})])
def test_a_pickled_function_runs_in_a_process_without_the_probe(pickler, options, observed):
    pytest.importorskip(pickler)
    assert observed(PICKLING.format(pickler, options)) == "11"


def test_source_is_read_as_it_was_written(observed):
    assert observed(SCRIPTED) == "3.0 ['x', '*', '2']"


def test_a_function_whose_signature_is_read_can_still_be_repaired(runner, tmp_path):
    def program(text):
        function = "import inspect\ndef forward(x):\n    return {}\ninspect.signature(forward)\n"
        call = "net(x.clone())" if text is FIXED else "net(x)"
        return PRELUDE + function.format(call) + text.removeprefix(PRELUDE).replace(call, "forward(x)")

    result, patched = repair(runner, tmp_path, program(CRASHING))
    assert (result.status, patched) == ("verified", program(FIXED))
