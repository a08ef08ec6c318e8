"""Programs that name CUDA, where there is none."""

import pytest
from harness import CRASHING, FIXED, PRELUDE, python, repair, write

from safegrad.source.discovery import load
from safegrad.verification.running.runs import Horizon, Program, Setup

SPELLINGS = {
    "method": ("", ".cuda()"),
    "name": ("", ".to('cuda:0', non_blocking=True)"),
    "device object": ("device = torch.device('cuda', 0)\ntorch.cuda.set_device(device)\n", ".to(device)"),
    "formatted": ("rank = 0\n", ".to(f'cuda:{rank}')"),
    "from a setting": ("import json\ndevice = json.loads('{\"on\": \"cuda\"}')['on']\n", ".to(device=device)"),
}
STAGED = """\
net = mlp(3, 1).cuda()
opt, staging = sgd(net), torch.empty(5, 3).pin_memory()
scaler = torch.amp.GradScaler("cuda")
for _ in range(3):
    with torch.autocast("cuda"):
        loss = sum(net(staging.normal_().to("cuda")).square().mean() for _ in range(2))
    opt.zero_grad()
    scaler.scale(loss).backward()
    scaler.step(opt)
    scaler.update()
    torch.cuda.synchronize()
    print(torch.cuda.max_memory_allocated(), torch.zeros(1, device="cuda"))
"""


@pytest.mark.parametrize("name", SPELLINGS)
def test_it_runs_on_the_cpu_and_the_verdict_says_so(name, runner, tmp_path):
    def on_cuda(text):
        setup, move = SPELLINGS[name]
        return text.replace("net = mlp(3, 3)", f"{setup}net = mlp(3, 3){move}").replace("5, 3):", f"5, 3){move}:")

    result, patched = repair(runner, tmp_path, on_cuda(CRASHING))
    assert result.summary.startswith("verified on cpu (in place of cuda)")
    assert patched == on_cuda(FIXED)


def test_a_move_to_the_gpu_still_copies(runner, tmp_path):
    result, _ = repair(runner, tmp_path, PRELUDE + STAGED)
    assert result.summary == "no fault in 3 steps of `python main.py` on cpu (in place of cuda)"


# What each expression does with `host`, or with `there`, which is on the first GPU.
COPIES = [
    "host.cuda()",
    "host.to(device)",
    "host.to(0)",
    "host.to(there)",
    "host.to(there.device)",
    "host.type_as(there)",
    "host.type(there.type())",
    "host.type(torch.cuda.FloatTensor)",
    "torch.as_tensor(host, device=device)",
    "host.pin_memory()",
    "there.cpu()",
    "there.to('cpu')",
    "there.to(host)",
    "there.type(torch.FloatTensor)",
    "there.to(device, copy=True)",
]
ALIASES = [
    "there.cuda()",
    "there.cuda(0)",
    "there.to(device)",
    "there.to('cuda:0', non_blocking=True)",
    "there[:].to(device=device)",
    "there.to(torch.float32)",
    "there.type_as(there + 1)",
    "there.type('torch.cuda.FloatTensor')",
    "torch.as_tensor(there, device=device)",
    "host.cpu()",
    "host.to(host.device)",
    "host.copy_(there).cpu()",
]
# Each of these is on the GPU already.
ON_GPU = [
    "there.exp()",
    "torch.zeros(3, device=there.device)",
    "torch.zeros_like(there)",
    "there.new_ones(3)",
    "torch.cuda.FloatTensor([1.0])",
    "nn.Linear(1, 1).to(device).weight",
    "copy.deepcopy(nn.Linear(1, 1).cuda()).weight",
    "torch.autograd.grad((leaf := there.clone().requires_grad_()).exp().sum(), leaf)[0]",
    "torch.load(io.BytesIO(saved.getvalue()), map_location=device)",
    "ThreadPoolExecutor(1).submit(host.cuda).result()",
]
MOVES = f"""\
import copy, io
from concurrent.futures import ThreadPoolExecutor
device = torch.device("cuda")
host, there, saved = torch.ones(3), torch.ones(3, device=device), io.BytesIO()
torch.save(host, saved)
evaluate = lambda text: eval(compile(text, __file__, "eval"), globals())
for text in {COPIES + ALIASES}:
    print(evaluate(text).data_ptr() in (host.data_ptr(), there.data_ptr()))
for text in {ON_GPU}:
    tensor = evaluate(text)
    print(tensor.cuda() is tensor and tensor.cpu() is not tensor)
"""
IDIOMS = """\
import argparse
parser = argparse.ArgumentParser()
parser.add_argument("--device", default="cuda", choices=["cpu", "cuda"])
name = parser.parse_args([]).device
with torch.cuda.device(0), torch.cuda.stream(torch.cuda.Stream()):
    torch.cuda.current_stream().wait_stream(torch.cuda.default_stream())
start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
start.record()
print(torch.cuda.get_device_name(0), torch.cuda.get_device_properties(0).total_memory, torch.cuda.mem_get_info())
assert isinstance(torch.cuda.LongTensor([1]), torch.cuda.LongTensor)
generator = torch.Generator(device=name).manual_seed(0)
loader = torch.utils.data.DataLoader(torch.zeros(20, 3, pin_memory=True), 5, shuffle=True, pin_memory=True)
net = nn.DataParallel(mlp(3, 3)).cuda(torch.cuda.current_device())
opt, scaler = sgd(net), torch.amp.GradScaler(name)
forward = torch.compile(lambda x: net(x.cuda() + torch.ones(3, device=name)), backend="aot_eager")
for x in loader:
    with torch.autocast(name, torch.bfloat16 if torch.cuda.is_bf16_supported() else torch.float16):
        loss = (forward(x) + torch.randn(3, generator=generator, device=name)).square().mean()
    opt.zero_grad()
    scaler.scale(loss).backward()
    scaler.step(opt)
    scaler.update()
end.record()
end.synchronize()
torch.cuda.empty_cache()
print(start.elapsed_time(end), torch.cuda.memory_allocated())
"""
FIRST_USES = [
    "torch.cuda.FloatTensor(1)",
    "torch.ones(1).type(torch.cuda.FloatTensor)",
    "torch.set_default_tensor_type('torch.cuda.FloatTensor')",
    "torch.cuda.device(0).__enter__()",
    "torch.cuda.get_device_name()",
    "torch.cuda.Stream()",
    "torch.cuda.Event()",
    "torch.Generator('cuda')",
    "torch.ones(1).pin_memory()",
    "torch.ones(1, pin_memory=True)",
]


@pytest.mark.parametrize("device", ["stand-in", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_a_move_copies_exactly_when_cuda_does(device, runner, tmp_path):
    write(tmp_path, {"main.py": PRELUDE + MOVES})
    if device == "cuda":
        output = python("main.py", cwd=tmp_path).stdout
    else:
        sources, _ = load([tmp_path])
        output = runner.run(
            Program(("python", "main.py"), tmp_path, cuda_on_cpu=True), sources, Setup(Horizon())
        ).output
    found = dict(zip(COPIES + ALIASES + ON_GPU, output.splitlines(), strict=False))
    assert found == {**dict.fromkeys(COPIES, "False"), **dict.fromkeys(ALIASES + ON_GPU, "True")}, output


def test_a_move_between_two_gpus_copies(runner, tmp_path):
    text = "x = torch.ones(1).cuda(1)\ntorch.cuda.set_device(1)\nassert x.to('cuda') is x is not x.to('cuda:0')\n"
    result, _ = repair(runner, tmp_path, FIXED + text)
    assert result.status == "clean", result


def test_the_usual_idioms_run(runner, tmp_path):
    result, _ = repair(runner, tmp_path, PRELUDE + IDIOMS)
    assert result.summary == "no fault in 4 steps of `python main.py` on cpu (in place of cuda)", result


@pytest.mark.parametrize("first", FIRST_USES)
def test_any_first_use_of_cuda_calls_for_the_stand_in(first, runner, tmp_path):
    result, _ = repair(runner, tmp_path, FIXED.replace(PRELUDE, f"{PRELUDE}{first}\n"))
    assert result.summary == "no fault in 4 steps of `python main.py` on cpu (in place of cuda)", result
