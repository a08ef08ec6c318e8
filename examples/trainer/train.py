"""Crashes inside the Trainer of transformers: the model writes to a result that `tanh` has saved."""

import torch
from torch import nn
from transformers import Trainer, TrainingArguments


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.head = nn.Linear(4, 4), nn.Linear(4, 1)

    def forward(self, x):
        h = self.body(x).tanh()
        h += x
        return {"loss": self.head(h).square().mean()}


torch.manual_seed(0)
arguments = TrainingArguments("out", max_steps=1000, gradient_accumulation_steps=2, save_strategy="no")
Trainer(Net(), arguments, train_dataset=[{"x": x} for x in torch.randn(64, 4)]).train()
