"""Each family of faults in a model, where a framework owns the loop. It is found and repaired as in plain torch."""

import sys

import pytest
from harness import cases, python, safegrad, write

pytestmark = pytest.mark.launcher

BASE = """\
class Base(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.last = nn.Linear(3, 4), nn.Linear(4, 1)

    def forward(self, x):
        return {"loss": self.loss(x)}


"""
START = """\
import torch
from model import Net

net, data = Net(), torch.randn(48, 3)
"""
END = 'print("weights", sum(p.abs().sum().item() for p in net.parameters()))\n'
LOOPS = {
    "lightning": """\
import lightning


class Task(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = net

    def training_step(self, batch):
        return self.net(batch)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


lightning.Trainer(max_epochs=1, logger=False).fit(Task(), torch.utils.data.DataLoader(data, 4))
""",
    "trainer": """\
from transformers import Trainer, TrainingArguments

arguments = TrainingArguments("out", 4, num_train_epochs=1, learning_rate=0.01, save_strategy="no")
Trainer(net, arguments, train_dataset=[{"x": x} for x in data]).train()
""",
}
CHOSEN = {"SG201": "cut", "SG701": "train"}


def project(folder, model, loop):
    return write(folder, {"model.py": model.replace("class Net(", BASE + "class Net("), "train.py": START + loop + END})


def weights_after_training(folder):
    return float(python("train.py", cwd=folder).stdout.split()[-1])


@pytest.mark.parametrize("case", cases("frameworks.txt"))
@pytest.mark.parametrize("framework", LOOPS)
def test_run_names_the_fault_and_fix_repairs_it(framework, case, tmp_path):
    folder = project(tmp_path / "written", case.written, LOOPS[framework])
    command = ("--", sys.executable, "train.py")
    assert f"\n{case.expected} model.py:" in python("-m", "safegrad", "run", *command, cwd=folder).stderr

    answer = ("--prefer", CHOSEN[case.expected]) if case.expected in CHOSEN else ()
    result = safegrad("fix", ".", *answer, *command, cwd=folder)
    assert result.returncode == 0, result.stdout + result.stderr
    meant = project(tmp_path / "meant", case.meant, LOOPS[framework])
    assert weights_after_training(folder) == pytest.approx(weights_after_training(meant), rel=1e-4)
