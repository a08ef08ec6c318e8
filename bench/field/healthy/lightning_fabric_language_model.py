# /// script
# dependencies = ["lightning==2.6.6", "torchmetrics==1.9.0"]
#
# [tool.field]
# batch = 2
# ///
"""Trains an LSTM language model with tied weights by truncated backpropagation through time under Fabric."""

import tempfile

import lightning as L
import torch
from torch import nn
from torchmetrics.text import Perplexity


class LanguageModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(20, 24)
        self.lstm = nn.LSTM(24, 24, batch_first=True)
        self.dropout = nn.Dropout(0.1)
        self.head = nn.Linear(24, 20)
        self.embedding.weight = self.head.weight

    def forward(self, tokens, state=None):
        hidden, state = self.lstm(self.embedding(tokens), state)
        return self.head(self.dropout(hidden)), state


fabric = L.Fabric(accelerator="cpu", devices=1)
fabric.launch()
fabric.seed_everything(0)
text = torch.randint(1, 3, (12, 97)).cumsum(dim=1) % 20
network = LanguageModel()
model, optimizer = fabric.setup(network, torch.optim.AdamW(network.parameters(), lr=2e-2))
scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.8)
perplexity = Perplexity()

with tempfile.TemporaryDirectory() as folder:
    for epoch in range(3):
        model.train()
        state = None
        for tokens, following in zip(text[:8, :-1].split(12, dim=1), text[:8, 1:].split(12, dim=1), strict=True):
            logits, state = model(tokens, state)
            fabric.backward(nn.functional.cross_entropy(logits.transpose(1, 2), following))
            fabric.clip_gradients(model, optimizer, max_norm=0.5)
            optimizer.step()
            optimizer.zero_grad()
            state = tuple(part.detach() for part in state)
        scheduler.step()
        model.eval()
        with torch.no_grad():
            perplexity.update(model(text[8:, :-1])[0], text[8:, 1:])
        print(f"result {perplexity.compute():.6g}")
        perplexity.reset()
        fabric.save(f"{folder}/last.ckpt", {"model": model, "optimizer": optimizer, "epoch": epoch})
