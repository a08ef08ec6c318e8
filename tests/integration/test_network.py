"""A run connects only to its own processes. Every address here is that of a socket which the test has opened."""

import contextlib
import select
import shutil
import socket
import tempfile

import pytest
from confining import on, run_main, use_system
from harness import CRASHING, FIXED, write
from surface import cli

HEADER = "import asyncio, ctypes, os, socket, subprocess, threading, urllib.request\n"
BY_PYTHON = {
    "tcp": "socket.create_connection(('localhost', {port}))",
    "udp": "socket.socket(type=socket.SOCK_DGRAM).sendto(b'x', ('127.0.0.1', {port}))",
    "unix": "socket.socket(socket.AF_UNIX).connect({path!r})",
}
# These pass Python's `socket.socket` by, as a C library does.
BY_C = {
    "tcp": "socket.SocketType().connect(('127.0.0.1', {port}))",
    "udp": "socket.SocketType(type=socket.SOCK_DGRAM).sendmsg([b'x'], [], 0, ('127.0.0.1', {port}))",
    "unix": "socket.SocketType(socket.AF_UNIX).connect({path!r})",
}
UPLOAD = "import socket\nsocket.create_connection(('127.0.0.1', {port})).sendall(b'weights')\n"
# The client of the hub raises this when it is offline.
OFFLINE_HUB = """\
import os
class OfflineModeIsEnabled(ConnectionError): pass
if os.environ["HF_HUB_OFFLINE"] == "1":
    raise OfflineModeIsEnabled
"""


@pytest.fixture
def system(request, runner, monkeypatch):
    use_system(request.param, runner, monkeypatch)
    return request.param


class Mock:
    def __init__(self, kind, folder):
        self.path = f"{folder}/mock"
        family = socket.AF_UNIX if kind == "unix" else socket.AF_INET
        self.socket = socket.socket(family, socket.SOCK_DGRAM if kind == "udp" else socket.SOCK_STREAM)
        self.socket.bind(self.path if kind == "unix" else ("127.0.0.1", 0))
        if kind != "udp":
            self.socket.listen(64)
        self.port = 0 if kind == "unix" else self.socket.getsockname()[1]
        self.address = self.path if kind == "unix" else f"127.0.0.1:{self.port}"

    def filled(self, code):
        return code.format(port=self.port, path=self.path)

    @property
    def was_reached(self):
        return bool(select.select([self.socket], [], [], 0)[0])


@pytest.fixture
def kind():
    return "tcp"


@pytest.fixture
def mock(kind):
    # The path of a socket has to be short.
    with tempfile.TemporaryDirectory() as folder:
        opened = Mock(kind, folder)
        with contextlib.closing(opened.socket):
            yield opened


def report_of(done):
    return " ".join((done.stdout + done.stderr).split())


@on("monitor", "namespaces", "none")
@pytest.mark.parametrize("kind", BY_PYTHON)
def test_python_reaches_no_other_process(system, kind, mock, runner, tmp_path):
    result = run_main(runner, tmp_path, HEADER + mock.filled(BY_PYTHON[kind]))
    assert not mock.was_reached
    assert "ConnectionRefusedError" in result.problem
    assert mock.address in result.refusals.connections


@on("monitor")
@pytest.mark.parametrize("kind", BY_C)
def test_a_library_reaches_no_other_process(system, kind, mock, runner, tmp_path):
    result = run_main(runner, tmp_path, HEADER + mock.filled(BY_C[kind]))
    assert not mock.was_reached
    assert result.refusals.connections == (mock.address,)


@pytest.mark.skipif(not shutil.which("bash"), reason="needs bash")
@on("monitor", "namespaces", "landlock", "none")
def test_another_program_reaches_no_other_process(system, mock, runner, tmp_path):
    code = "subprocess.run(['bash', '-c', 'echo x > /dev/tcp/127.0.0.1/{port}'], check=True)"
    assert not run_main(runner, tmp_path, HEADER + mock.filled(code)).succeeded
    assert not mock.was_reached


def test_a_name_is_not_looked_up(runner, tmp_path):
    # With this flag, the C library would ask no server even if the call got through.
    code = "socket.getaddrinfo('hub.invalid', 443, flags=socket.AI_NUMERICHOST)"
    result = run_main(runner, tmp_path, HEADER + code)
    assert "refused by safegrad" in result.problem
    assert result.refusals.connections == ("hub.invalid",)


@on("monitor", "namespaces", "none")
def test_a_run_reaches_its_own_processes(system, runner, tmp_path):
    code = """
server = socket.create_server(("127.0.0.1", 0))
if os.fork() == 0:
    socket.create_connection(server.getsockname()).sendall(b"hello")
    os._exit(0)
print(server.accept()[0].recv(5))
"""
    result = run_main(runner, tmp_path, HEADER + code)
    assert (result.output, result.refusals.connections) == ("b'hello'\n", ())


def test_a_refused_upload_after_training_blocks_no_patch(mock, runner, tmp_path):
    write(tmp_path, {"main.py": CRASHING + mock.filled(UPLOAD)})
    done = cli("fix", ".", cwd=tmp_path, runner=runner)
    assert not mock.was_reached
    assert (done.returncode, (tmp_path / "main.py").read_text()) == (0, FIXED + mock.filled(UPLOAD))
    assert f"refused a connection to {mock.address}; --allow-network" in report_of(done)
    assert f"ended the program at main.py:{len(FIXED.splitlines()) + 2}" in report_of(done)


def test_an_offline_hub_blocks_no_verdict(runner, tmp_path):
    write(tmp_path, {"main.py": FIXED + OFFLINE_HUB})
    done = cli("fix", ".", cwd=tmp_path, runner=runner)
    assert done.returncode == 0
    assert "no fault" in done.stdout and "refused a connection to the Hugging Face Hub" in report_of(done)


def test_a_refusal_in_the_training_loop_is_no_all_clear(mock, runner, tmp_path):
    upload = mock.filled(UPLOAD).replace("\n", "; ")
    write(tmp_path, {"main.py": FIXED.replace("opt.step()\n", f"opt.step()\n    {upload}\n")})
    done = cli("fix", ".", cwd=tmp_path, runner=runner)
    assert done.returncode == 1
    assert "no fault" not in done.stdout and mock.address in done.stdout


def test_a_refusal_in_a_finally_hides_no_fault(mock, runner, tmp_path):
    code = f"try:\n    exec({CRASHING!r})\nfinally:\n    exec({mock.filled(UPLOAD)!r})\n"
    assert "modified by an inplace operation" in run_main(runner, tmp_path, code).problem


@pytest.mark.skipif(not shutil.which("bash"), reason="needs bash")
@on("monitor")
def test_a_script_may_upload_after_the_program(system, mock, runner, tmp_path):
    command = ("bash", "-c", mock.filled("python main.py && echo x > /dev/tcp/127.0.0.1/{port}"))
    result = run_main(runner, tmp_path, FIXED, command)
    assert result.succeeded and result.has_backward
    assert result.refusals.connections == (mock.address,)


@on("monitor", "namespaces")
def test_a_flag_allows_the_network(system, mock, runner, tmp_path):
    write(tmp_path, {"main.py": FIXED + mock.filled(UPLOAD)})
    done = cli("fix", ".", "--allow-network", cwd=tmp_path, runner=runner)
    assert done.returncode == 0 and "refused" not in done.stdout
    assert mock.was_reached


def test_a_refusal_before_training_excuses_no_later_failure(mock, runner, tmp_path):
    telemetry = f"import time\ntry:\n    exec({mock.filled(UPLOAD)!r})\nexcept OSError:\n    time.sleep(0.1)\n"
    code = telemetry + FIXED + "import subprocess\nsubprocess.run('false', check=True)\n"
    assert "CalledProcessError" in run_main(runner, tmp_path, code).problem
