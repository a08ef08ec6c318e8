"""`%load_ext safegrad` and `%%safegrad`, in a real Jupyter kernel and in terminal IPython."""

import os
import select
import socket
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path
from textwrap import dedent

import pytest
from jupyter_client.manager import KernelManager

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the state is copied only on Linux")

PATIENCE = 300  # seconds
IMPORTS = "import copy, hashlib, logging, os, pickle, random, numpy, torch\nfrom torch import nn"
NET = """\
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = nn.Linear(3, 3)
        self.last = nn.Linear(3, 1)

    def forward(self, x):
        h = self.first(x).tanh()
        h *= 2
        return self.last(h)

model = Net()
opt = torch.optim.Adam(model.parameters())"""
SOUND = """\
model = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3), nn.Linear(3, 1))
opt = torch.optim.Adam(model.parameters())"""
LOOP = """\
for _ in range(5):
    opt.zero_grad()
    loss = model(torch.randn(4, 3)).square().mean()
    loss.backward()
    opt.step()"""
UNCLEARED = LOOP.replace("    opt.zero_grad()\n", "")


@dataclass
class Reply:
    number: int
    text: str = ""  # all that appeared under the cell, in order
    error: str | None = None
    offered: str | None = None


class Kernel:
    def __init__(self, folder):
        self.folder = folder
        # Two threads, so that OpenMP has a pool for a fork to lose.
        variables = {**os.environ, "OMP_NUM_THREADS": "2", "IPYTHONDIR": str(folder.parent / "ipython")}
        self.manager = KernelManager(transport="ipc", connection_file=str(folder.parent / f"{folder.name}.json"))
        self.manager.start_kernel(cwd=folder, env=variables)
        self.client = self.manager.client()
        self.client.start_channels()
        self.client.wait_for_ready(PATIENCE)

    def attempt(self, code, on_output=lambda text: None):
        pieces = []

        def note(message):
            content = message["content"]
            pieces.append(content.get("text", "") + content.get("data", {}).get("text/plain", ""))
            pieces.extend(content.get("traceback", ()))
            on_output("".join(pieces))

        content = self.client.execute_interactive(dedent(code), output_hook=note, timeout=PATIENCE)["content"]
        offered = next((payload["text"] for payload in content.get("payload", ())), None)
        return Reply(content["execution_count"], "".join(pieces), content.get("ename"), offered)

    def run(self, code):
        reply = self.attempt(code)
        assert reply.error is None, reply.text
        assert "safegrad itself failed" not in reply.text
        return reply

    def value(self, expression):
        return self.run(f"print({expression})").text.strip()

    def repair(self, code, flags=""):
        return self.run(f"%%safegrad {flags}\n{dedent(code)}")

    def children(self):
        tasks = Path(f"/proc/{self.value('os.getpid()')}/task")
        return [pid for file in tasks.glob("*/children") for pid in file.read_text().split()]


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    kernel = Kernel(tmp_path_factory.mktemp("kernel"))
    try:
        kernel.run(IMPORTS)
        kernel.run("(torch.ones(500, 500) @ torch.ones(500, 500)).exp().sum();")
        yield kernel
    finally:
        kernel.client.stop_channels()
        kernel.manager.shutdown_kernel(now=True)


@pytest.fixture
def kernel(shared):
    shared.run("%reload_ext safegrad\ntorch.manual_seed(0);")
    return shared


def test_a_fault_in_an_earlier_cells_class_is_verified_and_the_offers_train_the_same_model(kernel):
    kernel.run("%unload_ext safegrad")
    net = kernel.run(NET).number
    kernel.run("%load_ext safegrad\nkept = model; weights = model.first.weight.detach().clone()")

    repaired = kernel.repair(LOOP)
    assert f"SG101 cell {net}:9:9" in repaired.text
    assert f"read     cell {repaired.number}:5  by `loss.backward()`, step 1" in repaired.text
    assert "verified on cpu: for 5 steps, all 4 gradients equal those of your program" in repaired.text
    assert repaired.offered == f"%%safegrad_update {net}\n" + NET.replace("h *= 2", "h = h * 2")
    assert kernel.attempt(LOOP).error == "RuntimeError"

    updated = kernel.run(repaired.offered)
    assert kernel.value("model is kept, torch.equal(weights, model.first.weight)") == "True True"
    assert updated.offered == LOOP
    assert kernel.run(updated.offered).text == ""
    assert kernel.value("torch.equal(weights, model.first.weight)") == "False"
    assert "no fault in 5 steps" in kernel.repair(LOOP).text


def test_the_state_stays_bit_for_bit_and_no_output_leaks(kernel):
    kernel.run(SOUND)
    kernel.run(LOOP)
    kernel.run("""
        model[0].share_memory()
        mapped = numpy.memmap("mapped.bin", "float32", "w+", shape=4)
        log = open("log.txt", "w"); log.write("unflushed")
        open("data.txt", "w").write("0123456789" * 10); data = open("data.txt", "rb", buffering=0); data.read(3)
        logger = logging.Logger("training"); logger.addHandler(logging.StreamHandler())
        count = 0

        def digest():
            weights = [*model.state_dict().values(), *(each.grad for each in model.parameters())]
            moments = [value for state in opt.state.values() for value in state.values()]
            tensors = [each.detach().numpy().tobytes() for each in (*weights, *moments, torch.get_rng_state(), loss)]
            files = {name: open(name, "rb").read() for name in sorted(os.listdir())}
            names = sorted(name for name in globals() if not name.startswith("_"))
            rest = random.getstate(), numpy.random.get_state(), mapped.tobytes(), data.tell(), count
            return hashlib.sha256(pickle.dumps((tensors, files, names, rest, torch.get_num_threads()))).hexdigest()
        """)
    cell = dedent("""\
        assert data.read(2) == b"34" and mapped[0] == 0
        (torch.ones(500, 500) @ torch.ones(500, 500)).exp().sum()
        for _ in range(4):
            opt.zero_grad()
            out = model(torch.randn(4, 3) + random.random() + numpy.random.rand()).exp()
            out += 1
            loss = out.mean()
            loss.backward()
            opt.step()
            count += 1
            mapped += 1
            print("LEAK", file=log, flush=True)
            print("LEAK"); display("LEAK"); logger.error("LEAK"); os.write(1, b"LEAK")
        torch.save(model.state_dict(), "model.pt")
        os.remove("data.txt")""")
    before = kernel.value("digest()")
    repaired = kernel.repair(cell)
    assert "verified on cpu" in repaired.text
    assert "LEAK" not in repaired.text
    assert kernel.value("digest()") == before
    assert kernel.children() == []

    # The digest does see what the cell changes.
    kernel.run(repaired.offered)
    assert kernel.value("digest()") != before


def test_a_copy_draws_the_numbers_that_the_kernel_would(kernel):
    kernel.run(SOUND)
    draw = "(torch.rand(1).item(), random.random(), numpy.random.rand())"
    seed = "torch.manual_seed(7); random.seed(7); numpy.random.seed(7)"
    kernel.run(f"{seed}; expected = {draw}; {seed}")
    assert "no fault in 5 steps" in kernel.repair(f"assert {draw} == expected\n{LOOP}").text


def test_a_silent_fault_is_warned_of_once_and_repaired(kernel):
    kernel.run(SOUND)
    warned = kernel.run(UNCLEARED)
    assert warned.text.count("a silent fault") == 1
    assert f"step     cell {warned.number}:4" in warned.text
    assert kernel.run(UNCLEARED).text == ""

    repaired = kernel.repair(UNCLEARED, "--steps 4")
    assert "SG751" in repaired.text
    assert "verified on cpu" in repaired.text
    assert "for 4 steps" in repaired.text
    assert "opt.zero_grad()" in repaired.offered


def test_a_graph_left_by_a_crash_does_not_stop_the_repair(kernel):
    kernel.run("rnn = nn.GRUCell(3, 3)\nopt = torch.optim.SGD(rnn.parameters(), lr=0.1)\nh = torch.zeros(4, 3)")
    cell = dedent("""\
        for _ in range(8):
            h = rnn(torch.randn(4, 3), h)
            opt.zero_grad()
            h.square().mean().backward()
            opt.step()""")
    crashed = kernel.attempt(f"%%time\n{cell}")
    assert f"made     cell {crashed.number}:3" in crashed.text

    repaired = kernel.repair(cell)
    assert "verified on cpu" in repaired.text
    assert kernel.run(repaired.offered).text == ""


def test_a_patch_to_a_line_that_would_not_run_again_is_not_verified(kernel):
    definition = dedent("""\
        class Listed(nn.Module):
            def __init__(self):
                super().__init__()
                self.layers = [nn.Linear(3, 3)]
                self.last = nn.Linear(3, 1)

            def forward(self, x):
                return self.last(self.layers[0](x))""")
    build = "model = Listed()\nopt = torch.optim.SGD(model.parameters(), lr=0.1)"
    kernel.run(f"{definition}\n{build}")
    existing = kernel.repair(LOOP, "--prefer train")
    assert "SG7" in existing.text
    assert "verified on" not in existing.text
    assert "is not built again" in existing.text
    assert existing.offered is None

    rebuilt = kernel.repair(f"{build}\n{LOOP}", "--prefer train")
    assert "those of your program when it is made to" in rebuilt.text
    assert "nn.ModuleList" in rebuilt.offered


def test_an_optimizer_of_the_previous_model_is_named_where_it_was_built(kernel):
    built = kernel.run(SOUND).number
    kernel.run(LOOP)
    kernel.run("model = nn.Linear(3, 1)")
    for reply in (kernel.run(LOOP), kernel.repair(LOOP, "--prefer train")):
        assert f"built    cell {built}:2  by `torch.optim.Adam(model.parameters())`" in reply.text
        assert "verified on" not in reply.text
        assert reply.offered is None


def test_a_patched_closure_and_an_added_import_reach_what_exists(kernel):
    definition = "def scaled(by):\n    return lambda x: x * by\ndouble = scaled(2)"
    number = kernel.run(definition).number
    patched = "from math import floor\n" + definition.replace("x * by", "floor(x * by)").replace("(2)", "(3)")
    kernel.run(f"%%safegrad_update {number}\n{patched}")
    assert kernel.value("double(1.75)") == "3"


def test_magics_stay_in_the_offered_cell_and_do_not_run(kernel):
    kernel.run(SOUND)
    cell = dedent("""\
        !touch touched
        for _ in range(4):
            opt.zero_grad()
            %time out = model(torch.randn(4, 3)).exp()
            out += 1
            out.mean().backward()
            opt.step()""")
    repaired = kernel.repair(cell)
    assert f"note: cell {repaired.number}:2 is IPython's own, and was not run" in repaired.text
    assert repaired.offered == cell.replace("out += 1", "out = out + 1")
    assert not (kernel.folder / "touched").exists()


def test_the_kernels_persistent_workers_are_left_alone(kernel):
    kernel.run(SOUND)
    kernel.run("loader = torch.utils.data.DataLoader(torch.randn(12, 3), 4, num_workers=1, persistent_workers=True)")
    cell = "for x in loader:\n    opt.zero_grad()\n    model(x).square().mean().backward()\n    opt.step()"
    kernel.run(cell)
    workers = kernel.children()
    assert "no fault in 3 steps" in kernel.repair(cell).text
    assert kernel.value("len(list(loader))") == "3"
    assert kernel.children() == workers
    kernel.run("del loader")


@pytest.mark.parametrize(
    ("owner", "name", "stand_in", "reason"),
    [
        ("torch.cuda", "is_initialized", "lambda: True", "CUDA has started"),
        ("os", "fork", "mock.Mock(side_effect=OSError(12, 'no memory'))", "the system refuses a fork (no memory)"),
    ],
)
def test_a_state_that_cannot_be_copied_gets_the_diagnosis(kernel, owner, name, stand_in, reason):
    """No GPU is involved: torch is only made to say that CUDA has started."""
    net = kernel.run(NET).number
    cell = f"attempts.append(1)\n{LOOP}"
    kernel.run("from unittest import mock\nattempts = []")
    assert kernel.attempt(cell).error == "RuntimeError"
    kernel.run(f"patcher = mock.patch.object({owner}, {name!r}, {stand_in}); patcher.start();")
    try:
        reply = kernel.repair(cell)
    finally:
        kernel.run("patcher.stop();")
    assert f"the kernel's state cannot be copied, so the cell was not run: {reason}" in reply.text
    assert "the crash at step" in reply.text
    assert f"written  cell {net}:9" in reply.text
    assert "verified on" not in reply.text
    assert reply.offered is None
    assert kernel.value("attempts") == "[1]"


def test_an_interrupt_ends_the_copies_and_keeps_the_kernel(kernel):
    kernel.run("mark = 1")
    interrupts = []

    def interrupt(text):
        if "running" in text and not interrupts:
            interrupts.append(text)
            time.sleep(1)
            kernel.manager.interrupt_kernel()

    assert kernel.attempt("%%safegrad\nmark = 2\nwhile True: pass", interrupt).error == "KeyboardInterrupt"
    assert kernel.children() == []
    assert kernel.value("mark") == "1"


@pytest.mark.parametrize(
    ("cell", "message"),
    [
        ("%%safegrad --bogus\npass", "No such option: --bogus"),
        ("%%safegrad --diff\npass", "No such option: --diff"),
        ("%%safegrad --steps many\npass", "`%%safegrad --help` lists the flags"),
        ("%%safegrad --steps 0\npass", "`steps` cannot be 0"),
        ("%%safegrad --help\npass", "--prefer NAME"),
        ("%%safegrad\nx = (", ":2: syntax error"),
        ("%%safegrad\ninput()", "a copy of the kernel cannot ask for input"),
        ("%%safegrad\nimport asyncio\nawait asyncio.sleep(0)", "ran no backward"),
        ("%%safegrad_update x\npass", "takes the execution count of an earlier cell"),
    ],
)
def test_a_cell_that_cannot_be_repaired_gets_a_message(kernel, cell, message):
    reply = kernel.run(cell)
    assert message in reply.text
    assert reply.offered is None


def test_a_crash_is_explained_below_its_traceback(kernel):
    net = kernel.run(f"\n\n{NET}").number
    crashed = kernel.attempt(LOOP)
    traceback, _, explanation = crashed.text.partition("safegrad: the crash at step 1\n")
    assert "modified by an inplace operation" in traceback
    assert "probe" not in traceback
    assert explanation.startswith(f"SG101 cell {net}:10:13")
    assert f"read     cell {crashed.number}:4" in explanation
    assert "   -        h *= 2\n   +        h = h * 2\n" in explanation
    assert "that edit is unverified" in explanation
    assert "safegrad" not in kernel.attempt("1 / 0").text


def test_a_graph_that_an_earlier_cell_has_spent_is_named(kernel):
    kernel.run("cell = nn.RNNCell(3, 3)\nstate = torch.zeros(3)")
    training = "for x in torch.randn(1, 3):\n    state = cell(x, state)\n    state.sum().backward()"
    kernel.run(training)
    explanation = kernel.attempt(training).text.partition("safegrad: the crash")[2]
    assert "`state` carries a graph that an earlier backward has spent" in explanation
    assert "state.detach()" in explanation


def test_watching_changes_nothing_and_unloading_undoes_it(kernel):
    hooks = "sorted(map(len, get_ipython().events.callbacks.values()))"
    patched = f"torch.autograd.Variable._execution_engine, nn.Module.train, get_ipython().showtraceback, {hooks}"

    def trained():
        kernel.run(f"torch.manual_seed(1)\n{SOUND}")
        kernel.run(LOOP.replace("5", "30"))
        return kernel.value("[each.tolist() for each in model.state_dict().values()]")

    kernel.run("%unload_ext safegrad")
    plain = trained(), kernel.value(patched)
    kernel.run("%load_ext safegrad")
    assert trained() == plain[0]
    assert kernel.value(patched) != plain[1]
    kernel.run("%unload_ext safegrad")
    assert kernel.value(patched) == plain[1]
    assert kernel.attempt("%%safegrad\npass").error == "UsageError"


def test_a_failure_of_safegrads_own_lets_the_cell_go_on(kernel):
    kernel.run(SOUND)
    kernel.run("from unittest import mock")
    kernel.run("patcher = mock.patch('safegrad.cli.notebook.live.explained', side_effect=KeyError(1)); patcher.start()")
    reply = kernel.attempt(f"{UNCLEARED}\nprint('the end')")
    kernel.run("patcher.stop();")
    assert reply.error is None
    assert "safegrad itself failed" in reply.text
    assert "the end" in reply.text


def test_terminal_ipython(tmp_path):
    cells = [IMPORTS, "%load_ext safegrad", NET, LOOP, f"%%safegrad\n{LOOP}"]
    program = f"""
        from IPython.terminal.interactiveshell import TerminalInteractiveShell
        shell = TerminalInteractiveShell.instance(simple_prompt=True)
        for cell in {cells!r}:
            shell.run_cell(cell, store_history=True)
        print(shell.rl_next_input)
        """
    variables = {**os.environ, "IPYTHONDIR": str(tmp_path / "ipython")}
    command = [sys.executable, "-c", dedent(program)]
    done = subprocess.run(command, cwd=tmp_path, env=variables, capture_output=True, text=True, timeout=PATIENCE)
    assert "the crash at step 1\nSG101 cell 3:8:13" in done.stderr
    assert "verified on cpu" in done.stdout
    assert "%%safegrad_update 3\nclass Net" in done.stdout


def test_a_cell_connects_only_if_it_is_allowed_to(kernel):
    kernel.run(SOUND)
    with socket.create_server(("127.0.0.1", 0), backlog=16) as server:
        cell = f"{LOOP}\nimport socket; socket.create_connection({server.getsockname()})"
        refused = kernel.repair(cell)
        assert "no fault" in refused.text and "refused a connection to 127.0.0.1" in refused.text
        assert select.select([server], [], [], 0)[0] == []
        assert "refused" not in kernel.attempt(f"%%safegrad --allow-network\n{cell}").text
        assert select.select([server], [], [], 0)[0] == [server]


def test_an_open_file_is_copied_only_if_the_cell_writes_to_it(kernel):
    kernel.run(SOUND)
    kernel.run("""
        table = open("table.bin", "w+b", buffering=0); table.write(b"old")
        rows = open("rows.bin", "w+b", buffering=0); rows.write(b"old")
        """)
    reading = f"assert os.path.samefile(f'/proc/self/fd/{{table.fileno()}}', 'table.bin')\n{LOOP}"
    assert "no fault" in kernel.repair(reading).text
    assert "no fault" in kernel.repair(f"rows.write(b'er'); rows.seek(0); assert rows.read() == b'older'\n{LOOP}").text
    assert (kernel.folder / "rows.bin").read_text() == "old"
