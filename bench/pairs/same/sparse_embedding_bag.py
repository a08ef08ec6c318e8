# /// script
# dependencies = []
#
# [tool.pair]
# commands = ["python train.py", "python train.py --sparse"]
# ///
"""A bag of words under Adagrad, by a dense Embedding and a mean or by an EmbeddingBag with sparse gradients."""

import argparse

import torch
import torch.nn.functional as F
from torch import nn

parser = argparse.ArgumentParser()
parser.add_argument("--sparse", action="store_true")
args = parser.parse_args()

torch.manual_seed(0)
labels = torch.randint(4, (25, 24))
words = (labels[..., None] * 100 + torch.randint(180, (25, 24, 9))) % 400
table = 0.1 * torch.randn(400, 16)
head = nn.Linear(16, 4)
if args.sparse:
    embed = nn.EmbeddingBag.from_pretrained(table, freeze=False, mode="mean", sparse=True)
else:
    embed = nn.Embedding.from_pretrained(table, freeze=False)
optimizer = torch.optim.Adagrad([*embed.parameters(), *head.parameters()], lr=0.5, initial_accumulator_value=0.01)
for x, y in zip(words, labels, strict=True):
    optimizer.zero_grad()
    loss = F.cross_entropy(head(embed(x) if args.sparse else embed(x).mean(1)), y)
    loss.backward()
    optimizer.step()
print(loss.item())
