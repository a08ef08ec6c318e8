"""What a GPU demands of safegrad. Each rule is imitated on the CPU, and met for real where there is CUDA."""

import itertools
import os
import sys
import textwrap

import pytest
from harness import ALTERNATIVES, CRASHING, FIXED, PRELUDE, judge_of, repair, write
from watching import in_a_fork

from safegrad.verification.running.runner import Runner
from safegrad.verification.running.runs import Horizon, Program, Setup

OBSERVED = Setup(Horizon(), frozenset({"snapshot"}))
on_both = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])


@pytest.fixture(scope="module")
def cuda_runner():
    with Runner({}, sys.executable, "cuda", Horizon(), timeout=300) as started:
        yield started


@pytest.fixture
def runner_for(request, monkeypatch):
    """On the CPU, a runner that takes its machine to have a GPU."""

    def choose(device):
        chosen = request.getfixturevalue("cuda_runner" if device == "cuda" else "runner")
        chosen.wait_until_ready()
        monkeypatch.setattr(chosen, "has_cuda", True)
        return chosen

    return choose


def on(device, text):
    return text.replace(PRELUDE, f"{PRELUDE}torch.set_default_device('{device}')\n" if device == "cuda" else PRELUDE)


def run(runner, folder, text, setup=OBSERVED):
    done = runner.run(Program(("python", "main.py"), write(folder, {"main.py": text})), {}, setup)
    assert done.succeeded, done.output
    return done


ATTENTION = {
    "cpu": """\
class Attend(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, mask):
        ctx.save_for_backward(mask)
        return x * mask[:, :1]

    @staticmethod
    def backward(ctx, grad):
        [mask] = ctx.saved_tensors
        assert (mask.stride(0), mask.storage_offset()) == (16, 16), "the mask is not aligned"
        assert not torch.is_deterministic_algorithms_warn_only_enabled(), "the sum is in any order"
        return grad * mask[:, :1], None
attend = Attend.apply
""",
    "cuda": """\
from torch.nn.attention import SDPBackend, sdpa_kernel
def attend(x, mask):
    with sdpa_kernel(SDPBackend.EFFICIENT_ATTENTION):
        return F.scaled_dot_product_attention(*[x[None, None]] * 3, mask)
""",
}
MASKED = """\
net = nn.Linear(8, 8)
opt = sgd(net)
masks = torch.rand(14, 16)
for x in torch.randn(4, 13, 8):
    loss = attend(net(x), masks[1:, :13]).square().mean()
    masks.mul_(0.5)
    opt.zero_grad()
    loss.backward()
    opt.step()
"""


@on_both
def test_attention_gets_its_mask_back_aligned_and_is_deterministic(device, runner_for, tmp_path):
    text = on(device, PRELUDE + ATTENTION[device] + MASKED)
    # A patch that keeps the layout: the next mask is a new tensor.
    verdict = judge_of(runner_for(device), tmp_path, text)(text.replace("masks.mul_(0.5)", "masks = masks * 0.5"))
    assert verdict.status == "verified", verdict


SETTINGS = """\
torch.backends.cudnn.benchmark = True
torch.backends.cudnn.deterministic = False
torch.use_deterministic_algorithms(False)
torch.set_deterministic_debug_mode("warn")
with torch.backends.cudnn.flags(enabled=True, benchmark=True):
    print(torch.backends.cudnn.benchmark, torch.backends.cudnn.deterministic, torch.get_deterministic_debug_mode())
"""
# `put_` has no deterministic form on any device.
NONDETERMINISTIC = "torch.zeros(3).put_(torch.tensor([0]), torch.ones(1))\n"


@on_both
@pytest.mark.parametrize(("operation", "mode"), [("", 2), (NONDETERMINISTIC, 1)], ids=["strict", "warning"])
def test_determinism_is_strict_unless_that_raises(device, operation, mode, runner_for, tmp_path):
    done = run(runner_for(device), tmp_path, on(device, PRELUDE + SETTINGS + operation))
    assert f"False True {mode}\n" in done.output


@on_both
def test_a_program_with_a_nondeterministic_operation_is_repaired(device, runner_for, tmp_path):
    result, patched = repair(runner_for(device), tmp_path, on(device, CRASHING + NONDETERMINISTIC))
    assert (result.status, patched) == ("verified", on(device, FIXED + NONDETERMINISTIC))


CHOOSING = """\
import ctypes, os, subprocess, sys
os.environ["CUDA_VISIBLE_DEVICES"] = {!r}
driver_reads = ctypes.CDLL(None).getenv
driver_reads.restype = ctypes.c_char_p
print(driver_reads(b"CUDA_VISIBLE_DEVICES"), torch.cuda.is_available(), torch.cuda.device_count() > 0)
"""


@pytest.mark.parametrize("machine", ["any", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_a_program_cannot_undo_device_cpu(machine, runner, tmp_path):
    child = "if not sys.argv[1:]:\n    subprocess.run([sys.executable, __file__, 'child'], env=dict(os.environ))\n"
    assert run(runner, tmp_path, PRELUDE + CHOOSING.format("0") + child).output == "b'' False False\n" * 2


@on_both
def test_a_program_cannot_undo_device_cuda(device, runner_for, tmp_path, monkeypatch):
    runner = runner_for(device)
    monkeypatch.setattr(runner, "device", "cuda")
    hiding = run(runner, tmp_path, PRELUDE + CHOOSING.format("-1")).output
    choosing = run(runner, tmp_path, PRELUDE + CHOOSING.format("0")).output
    assert "-1" not in hiding and str(device == "cuda") in hiding
    assert choosing.startswith("b'0'")


COUNTING = {
    "cpu": """\
torch.Tensor.is_cpu = False
waits = []
def counted(function):
    return lambda *args: waits.append(1) or function(*args)
torch.equal = counted(torch.equal)
for name in ("item", "tolist", "__bool__", "__float__"):
    setattr(torch.Tensor, name, counted(getattr(torch.Tensor, name)))
""",
    "cuda": """\
import warnings
waits = warnings.catch_warnings(record=True).__enter__()
warnings.simplefilter("always")
torch.cuda.set_sync_debug_mode("warn")
""",
}
DEEP = """\
net = nn.Sequential(*(layer for _ in range({}) for layer in (nn.Linear(8, 8), nn.BatchNorm1d(8), nn.ReLU(True))))
opt = sgd(net)
for x in torch.randn(3, 4, 8):
    waits.clear()
    opt.zero_grad()
    net(x).square().mean().backward()
    opt.step()
print(len(waits))
"""


@on_both
def test_a_step_waits_for_the_device_as_often_whatever_the_models_size(device, runner_for, tmp_path):
    texts = (on(device, PRELUDE + COUNTING[device] + DEEP.format(layers)) for layers in (1, 12))
    small, large = (int(run(runner_for(device), tmp_path, text).output.split()[-1]) for text in texts)
    assert 0 < small == large <= 4


OVERFLOWING = """\
net = mlp(3, 3)
opt, scaler = torch.optim.Adam(net.parameters(), fused=True), torch.amp.GradScaler("cpu")
for turn, x in enumerate(torch.randn(150, 5, 3), 1):
    if turn == 50:
        waits.clear()
    opt.zero_grad()
    scaler.scale(net(x).square().mean() * (1e38 if turn in (60, 61) else 1)).backward()
    scaler.step(opt)
    scaler.update()
print(len(waits))
opt.zero_grad()
(net(x).sum() * torch.nan).backward()
opt.step()
"""


def test_a_fused_optimizer_under_a_scaler_adds_one_wait_to_each_step(tmp_path):
    write(tmp_path, {"main.py": PRELUDE + COUNTING["cpu"] + OVERFLOWING})
    plain, _, _, _ = in_a_fork(tmp_path, None, "")
    watched, warnings, _, _ = in_a_fork(tmp_path, {}, "")
    assert int(watched) - int(plain) == 101  # steps
    # The two steps that the scaler has skipped are neither a fault nor counted.
    assert warnings.count("SG60") == 1 and "step 149" in warnings, warnings


CAPTURING = """\
torch.cuda.is_initialized = torch.cuda.is_current_stream_capturing = lambda: step == 20
net = mlp(3, 3)
for step, x in enumerate(torch.randn(22, 5, 3)):
    net(x).sum().backward()
    net(x).mean().backward()
"""


def test_a_watch_says_once_that_it_cannot_see_the_replays_of_a_cuda_graph(tmp_path):
    write(tmp_path, {"main.py": PRELUDE + "step = 0\n" + CAPTURING})
    _, warnings, raised, _ = in_a_fork(tmp_path, {}, "")
    line = PRELUDE.count("\n") + 5
    said = f"safegrad: a CUDA graph captures the backward at main.py:{line}, and its replays are not watched\n"
    assert (warnings, raised) == (said, "")


OFFLOADING = """\
from torch.multiprocessing.reductions import StorageWeakRef
weight = nn.Parameter(torch.ones(5000))
with torch.autograd.graph.saved_tensors_hooks(lambda t: (t.device, t.detach().clone()), lambda packed: packed[1]):
    hidden = weight * 2
    loss = hidden.sin().sum()
memory = StorageWeakRef(hidden.untyped_storage())
del hidden
print(memory.expired())
loss.backward()
"""


def test_a_tensor_that_the_program_offloads_is_freed(runner, tmp_path):
    assert run(runner, tmp_path, PRELUDE + OFFLOADING).output.split()[-1] == "True"


SPINNING = """\
import multiprocessing
import torch.distributed as dist
def train(rank):
    dist.init_process_group("gloo", "file:///dev/shm/" + NAME, rank=rank, world_size=2)
    loss = mlp(3, 3)(torch.ones(3)).sum()
    loss.backward()
    dist.barrier()
    if rank == 0:
        loss.backward()
    while True:  # as NCCL waits for a peer
        pass
ranks = [multiprocessing.get_context("fork").Process(target=train, args=(rank,)) for rank in range(2)]
for rank in ranks:
    rank.start()
for rank in ranks:
    rank.join()
"""


def test_a_run_ends_when_a_rank_has_failed_and_its_peer_spins(runner, tmp_path):
    text = PRELUDE + f"NAME = 'safegrad-test-{os.getpid()}'\n" + SPINNING
    done = runner.run(Program(("python", "main.py"), write(tmp_path, {"main.py": text})), {}, Setup(Horizon()))
    assert done.code is not None, "it has run into the timeout"
    assert "second time" in done.problem


FORKING = """\
import os
def refuse(tensor):
    raise RuntimeError("CUDA error: initialization error")
def lose_the_device():
    detach = torch.Tensor.detach
    torch.Tensor.detach = lambda tensor: refuse(tensor) if tensor is norm.running_mean else detach(tensor)
norm = nn.BatchNorm1d(3)
opt = sgd(norm)
os.register_at_fork(after_in_child=lose_the_device)
for x in torch.utils.data.DataLoader(list(torch.randn(8, 3).cpu()), 4, num_workers=1, multiprocessing_context="fork"):
    norm(x).square().mean().backward()
    opt.step()
"""


def test_a_data_loaders_worker_leaves_its_parents_model_alone(runner, tmp_path):
    assert "CUDA error" not in run(runner, tmp_path, PRELUDE + FORKING).output


EXHAUSTING = {
    "cpu": "raise torch.cuda.OutOfMemoryError('CUDA out of memory. Tried to allocate 2.00 GiB')",
    "cuda": "torch.empty(2**45)",
}


@on_both
@pytest.mark.parametrize("text", [CRASHING, FIXED], ids=["faulty", "correct"])
def test_memory_that_runs_out_under_observation_is_not_the_programs_fault(device, text, runner_for, tmp_path):
    when_observed = f"if torch._C._autograd._top_saved_tensors_default_hooks(False):\n    {EXHAUSTING[device]}\n"
    result, _ = repair(runner_for(device), tmp_path, on(device, text + when_observed))
    report = "\n".join([result.summary, *result.details])
    assert result.status != "verified" and not result.summary.startswith("no fault")
    assert "ran out of memory at main.py" in report and "in safegrad's own run" in report, report


FIRST_KERNEL = {
    "cpu": """\
import os, subprocess
cache = os.environ.get("TRITON_CACHE_DIR") or os.path.expanduser("~/.triton/cache")
subprocess.run(["sh", "-c", 'mkdir -p "$0/key" && echo > "$0/key/kernel.so"', cache], check=True)
""",
    "cuda": "torch.compile(lambda x: x.sin() + 1)(torch.ones(9, device='cuda'))\n",
}


@on_both
def test_a_first_kernel_can_create_its_cache(device, tmp_path, monkeypatch):
    (tmp_path / "home").mkdir()
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    for name in ("TRITON_CACHE_DIR", "TRITON_HOME", "XDG_CACHE_HOME"):
        monkeypatch.delenv(name, raising=False)
    with Runner({}, sys.executable, device, Horizon(), timeout=300) as runner:
        run(runner, tmp_path / "project", PRELUDE + FIRST_KERNEL[device], Setup(Horizon()))
    assert os.listdir(tmp_path / "home") == []


# Each family's fault, as the body of a step. `amp` is a context, and `finish` runs the backward and the step.
FAULTS = {
    "snapshot": (
        "with amp():\n    h = net(x).tanh()\n    <<h *= 2|h = h * 2>>\n    loss = head(h).square().mean()\nfinish(loss)"
    ),
    "cut": (
        "with amp():\n    state = net(x + state<<|.detach()>>)\n    loss = head(state).square().mean()\nfinish(loss)"
    ),
    "retain": (
        "with amp():\n    h = head(net(x))\n    first, loss = h.abs().mean(), h.square().mean()\n"
        "scaler.scale(first).backward(<<|retain_graph=True>>)\nfinish(loss)"
    ),
    "replay": (
        "with amp():\n    <<pass|features = net(fixed)>>\n    loss = head(features + x).square().mean()\nfinish(loss)"
    ),
    "legal-write": (
        "with amp():\n    loss = head(net(x)).square().mean()\nfinish(loss)\n"
        "<<head[0].weight.clamp_(-0.2, 0.2)|with torch.no_grad():\n    head[0].weight.clamp_(-0.2, 0.2)>>"
    ),
    "slopes": (
        "with amp():\n    error = head(net(x)).float().square().mean()\n"
        "    loss = <<torch.tensor(error.item())|error>>\nfinish(loss)"
    ),
}
MIXED = """\
torch.set_float32_matmul_precision("{precision}")
net, head = mlp(8, 8), mlp(8, 1)
opt = torch.optim.{optimizer}([*net.parameters(), *head.parameters()], lr=0.01, fused={fused})
# The first steps overflow float16, and are skipped.
scaler = torch.amp.GradScaler("{device}", 2.0**19, backoff_factor=0.1, enabled={dtype} == torch.float16)
def amp():
    return torch.autocast("{device}", {dtype}, enabled={dtype} != torch.float32)
def finish(loss):
    scaler.scale(loss).backward()
    scaler.step(opt)
    scaler.update()
    opt.zero_grad()
state, fixed = torch.zeros(5, 8), torch.randn(5, 8)
with amp():
    features = net(fixed)
for x in torch.randn(8, 5, 8):
"""
PRECISIONS = {
    "float16": {"dtype": "torch.float16", "optimizer": "SGD", "fused": False, "precision": "highest"},
    "float16, fused": {"dtype": "torch.float16", "optimizer": "AdamW", "fused": True, "precision": "highest"},
    "bfloat16": {"dtype": "torch.bfloat16", "optimizer": "AdamW", "fused": False, "precision": "highest"},
    "TF32, fused": {"dtype": "torch.float32", "optimizer": "SGD", "fused": True, "precision": "medium"},
}


def mixtures():
    """On the CPU, `make test` takes each reference in one precision, and each precision at least once."""
    sample = set(zip(FAULTS, itertools.cycle(PRECISIONS)))
    for pair in itertools.product(FAULTS, PRECISIONS):
        yield pytest.param(*pair, "cpu", marks=() if pair in sample else pytest.mark.outcomes)
        yield pytest.param(*pair, "cuda", marks=pytest.mark.cuda)


@pytest.mark.parametrize(("reference", "precision", "device"), list(mixtures()))
def test_each_reference_works_in_mixed_precision(reference, precision, device, runner_for, tmp_path):
    loop = PRELUDE + MIXED.format(device=device, **PRECISIONS[precision]) + textwrap.indent(FAULTS[reference], "    ")
    written, meant = (on(device, ALTERNATIVES.sub(side, loop)) for side in (r"\1", r"\2"))
    judge = judge_of(runner_for(device), tmp_path, written)
    assert judge(meant).status == "verified", judge(meant)
    assert judge(meant.replace("scale(loss)", "scale(loss * 1.2)")).status == "refuted"
