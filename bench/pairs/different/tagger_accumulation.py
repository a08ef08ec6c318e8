# /// script
# dependencies = []
#
# [tool.pair]
# commands = ["python train.py", "python train.py --accumulate 4"]
# step = 1
# ///
"""A tagger of padded sentences takes the mean of its micro-batches' means, whatever their numbers of words."""

import argparse

import torch
import torch.nn.functional as F
from torch import nn

parser = argparse.ArgumentParser()
parser.add_argument("--accumulate", type=int, default=1)
args = parser.parse_args()


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.gru, self.head = nn.Embedding(60, 16), nn.GRU(16, 24, batch_first=True), nn.Linear(24, 5)

    def forward(self, words):
        return self.head(self.gru(self.embed(words))[0])


torch.manual_seed(0)
words = torch.randint(60, (15, 16, 14))
tags = (words % 5).masked_fill(torch.arange(14) >= torch.randint(2, 15, (15, 16, 1)), -100)
model = Tagger()
optimizer = torch.optim.AdamW(model.parameters(), lr=5e-3)
for batch, answers in zip(words, tags, strict=True):
    for x, y in zip(batch.chunk(args.accumulate), answers.chunk(args.accumulate), strict=True):
        logits = model(x)
        loss = F.cross_entropy(logits.flatten(0, 1), y.flatten())  # mistake
        (loss / args.accumulate).backward()  # mistake
    optimizer.step()
    optimizer.zero_grad()
print(loss.item())
