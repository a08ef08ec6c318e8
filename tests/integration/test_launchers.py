"""Projects as people lay them out and start them. The patched code must be the code that runs."""

import os
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest
from harness import contents, safegrad, write

BIN = Path(sys.executable).parent
MODEL = """\
import torch
from torch import nn


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.last = nn.Linear(3, 4), nn.Linear(4, 1)

    def forward(self, x):
        h = self.first(x).tanh()
        h += 1
        return self.last(h).square().mean()
"""
LOOP = """\
import torch

net = Net()
opt = torch.optim.Adam(net.parameters())
while True:
    opt.zero_grad()
    net(torch.randn(5, 3)).backward()
    opt.step()
    torch.save(net.state_dict(), "last.pt")
"""
SCRIPT = "from model import Net\n" + LOOP
TEST = """\
import torch
from model import Net


def test_training():
    net = Net()
    net(torch.randn(5, 3)).backward()
    assert net.first.weight.grad.any()
"""
LIGHTNING = """\
import lightning
import torch
from model import Net


class Task(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = Net()

    def training_step(self, batch):
        loss = self.net(batch)
        self.log("loss", loss)
        return loss

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())


loader = torch.utils.data.DataLoader(torch.randn(32, 3), batch_size=4, shuffle=True, num_workers=1)
lightning.Trainer(max_epochs=-1, accumulate_grad_batches=2, precision="bf16-mixed").fit(Task(), loader)
"""
HYDRA = """\
import hydra
import torch
from model import Net


@hydra.main(config_path=".", config_name="config", version_base="1.3")
def main(config):
    net = Net()
    opt = torch.optim.SGD(net.parameters(), lr=config.lr)
    for _ in range(config.steps):
        opt.zero_grad()
        net(torch.randn(5, 3)).backward()
        opt.step()
        torch.save(net.state_dict(), "last.pt")


main()
"""
ACCELERATE = """\
import torch
from accelerate import Accelerator
from model import Net

accelerator, net = Accelerator(gradient_accumulation_steps=2), Net()
loader = torch.utils.data.DataLoader(torch.randn(64, 3), batch_size=4, shuffle=True)
net, opt, loader = accelerator.prepare(net, torch.optim.AdamW(net.parameters()), loader)
for batch in loader:
    with accelerator.accumulate(net):
        accelerator.backward(net(batch))
        opt.step()
        opt.zero_grad()
    accelerator.save_state("state")
"""
TRAINER = """\
import torch
from model import Net
from transformers import Trainer, TrainingArguments


class Task(Net):
    def forward(self, x):
        return {"loss": super().forward(x)}


arguments = TrainingArguments("out", max_steps=1000, save_steps=2, save_total_limit=1, gradient_accumulation_steps=2)
Trainer(Task(), arguments, train_dataset=[{"x": x} for x in torch.randn(64, 3)]).train()
"""


def assert_fixes(folder, files, *arguments, model="model.py", **options):
    write(folder, {model: MODEL, **files})
    before = contents(folder)
    result = safegrad("fix", "--steps", "5", *arguments, cwd=folder, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    assert "\nverified on " in result.stdout
    assert contents(folder) == {**before, model: MODEL.replace("h += 1", "h = h + 1").encode()}
    return result


def test_a_module_in_a_src_layout(tmp_path):
    files = {"src/app/__init__.py": "", "src/app/train.py": "from .model import Net\n" + LOOP}
    command = ("src", "--", sys.executable, "-m", "app.train")
    assert_fixes(tmp_path, files, *command, model="src/app/model.py", env={**os.environ, "PYTHONPATH": "src"})


def test_an_editable_install_in_the_active_environment_which_lacks_safegrad(tmp_path):
    environment = tmp_path / "environment"
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", environment], check=True)
    [packages] = environment.glob("lib/*/site-packages")
    (packages / "paths.pth").write_text(f"{tmp_path / 'project' / 'src'}\n{sysconfig.get_path('purelib')}\n")
    assert subprocess.run(
        [environment / "bin" / "python", "-I", "-c", "import safegrad"], capture_output=True
    ).returncode
    before = contents(environment)
    files = {"src/app/__init__.py": "", "scripts/train.py": "from app.model import Net\n" + LOOP}
    variables = {**os.environ, "VIRTUAL_ENV": str(environment)}
    assert_fixes(tmp_path / "project", files, ".", model="src/app/model.py", env=variables)
    assert contents(environment) == before


def test_pytest_as_the_run_setting(tmp_path):
    settings = f'[tool.safegrad]\nrun = ["{BIN / "pytest"}", "-q"]\n'
    assert_fixes(tmp_path, {"test_model.py": TEST, "pyproject.toml": settings}, ".")


def test_a_shell_script_whose_pipe_hides_the_exit_code(tmp_path):
    files = {"train.py": SCRIPT, "go.sh": f'"{sys.executable}" train.py 2>&1 | cat\n'}
    assert_fixes(tmp_path, files, ".", "--", "sh", "go.sh")


@pytest.mark.launcher
def test_lightning(tmp_path):
    assert_fixes(tmp_path, {"train.py": LIGHTNING}, ".")


@pytest.mark.launcher
def test_hydra(tmp_path):
    files = {"train.py": HYDRA, "config.yaml": "lr: 0.1\nsteps: 1\n"}
    assert_fixes(tmp_path, files, ".", "--", sys.executable, "train.py", "steps=100", "hydra.job.chdir=True")


@pytest.mark.launcher
def test_accelerate(tmp_path):
    assert_fixes(tmp_path, {"train.py": ACCELERATE}, ".", "--", str(BIN / "accelerate"), "launch", "train.py")


@pytest.mark.launcher
def test_the_hugging_face_trainer(tmp_path):
    assert_fixes(tmp_path, {"train.py": TRAINER}, ".")
