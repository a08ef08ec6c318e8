# /// script
# dependencies = []
#
# [tool.field]
# batch = 1
# ///
"""Trains a transformer tagger under float16 autocast with a GradScaler, clipping and averaged weights."""

import torch
from torch import nn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
from torch.utils.data import DataLoader, TensorDataset


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(30, 32, padding_idx=0)
        self.positions = nn.Parameter(0.02 * torch.randn(10, 32))
        self.layers = nn.ModuleList(nn.TransformerEncoderLayer(32, 4, 64, batch_first=True) for _ in range(2))
        self.head = nn.Linear(32, 5)

    def forward(self, tokens):
        hidden = self.embedding(tokens) + self.positions
        for layer in self.layers:
            hidden = layer(hidden, src_key_padding_mask=tokens == 0)
        return self.head(hidden).transpose(1, 2)


torch.manual_seed(0)
tokens = torch.randint(1, 30, (160, 10)) * (torch.arange(10) < torch.randint(5, 11, (160, 1)))
tags = (tokens % 5).masked_fill(tokens == 0, -100)
model = Tagger()
average = AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(0.8))
optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
scaler = torch.amp.GradScaler("cpu")

for _ in range(3):
    for x, y in DataLoader(TensorDataset(tokens[:128], tags[:128]), batch_size=16, shuffle=True):
        optimizer.zero_grad()
        with torch.autocast("cpu", dtype=torch.float16):
            loss = nn.functional.cross_entropy(model(x), y)
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        scaler.step(optimizer)
        scaler.update()
        average.update_parameters(model)

average.eval()
with torch.inference_mode():
    print(f"result {nn.functional.cross_entropy(average(tokens[128:]), tags[128:]):.6g}")
