"""Programs that name CUDA, where there is none."""

import pytest
from harness import CRASHING, FIXED, PRELUDE, repair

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
