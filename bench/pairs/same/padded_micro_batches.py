# /// script
# dependencies = []
#
# [tool.pair]
# commands = ["python train.py", "python train.py --accumulate 4"]
# ///
"""A causal Transformer whose micro-batches are each padded to their own longest sequence, with a loss per token."""

import argparse

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pad_sequence

parser = argparse.ArgumentParser()
parser.add_argument("--accumulate", type=int, default=1)
args = parser.parse_args()


class LanguageModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens = nn.Embedding(50, 32, padding_idx=0)
        self.positions = nn.Embedding(24, 32)
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(32, 4, 64, 0.0, "gelu", batch_first=True, norm_first=True) for _ in range(2)
        )
        self.head = nn.Linear(32, 50)

    def forward(self, tokens):
        length = tokens.shape[1]
        hidden = self.tokens(tokens) + self.positions(torch.arange(length))
        future = torch.ones(length, length, dtype=torch.bool).triu(1)
        for layer in self.layers:
            hidden = layer(hidden, future, tokens == 0)
        return self.head(hidden)


torch.manual_seed(0)
rng = np.random.default_rng(0)
texts = [(rng.integers(49) + rng.integers(1, 4) * torch.arange(rng.integers(5, 24))) % 49 + 1 for _ in range(320)]
model = LanguageModel()
optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3, betas=(0.9, 0.95))
size = 16 // args.accumulate
for start in range(0, len(texts), 16):
    batch = texts[start : start + 16]
    count = sum(len(text) - 1 for text in batch)
    for offset in range(0, 16, size):
        tokens = pad_sequence(batch[offset : offset + size], batch_first=True)
        logits = model(tokens[:, :-1])
        loss = F.cross_entropy(logits.transpose(1, 2), tokens[:, 1:], ignore_index=0, reduction="sum") / count
        loss.backward()
    nn.utils.clip_grad_norm_(model.parameters(), 0.5)
    optimizer.step()
    optimizer.zero_grad()
print(loss.item())
