"""Runs under Lightning, but the blocks are in a plain list, so the optimizer never gets them."""

import lightning
import torch
from torch import nn


class Task(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.blocks = [nn.Linear(4, 4) for _ in range(2)]
        self.head = nn.Linear(4, 1)

    def training_step(self, x):
        for block in self.blocks:
            x = block(x).tanh()
        return (self.head(x) - 1).square().mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


torch.manual_seed(0)
loader = torch.utils.data.DataLoader(torch.randn(64, 4), batch_size=8)
lightning.Trainer(max_epochs=1, accelerator="cpu", logger=False, enable_checkpointing=False).fit(Task(), loader)
