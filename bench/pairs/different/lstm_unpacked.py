# /// script
# dependencies = []
#
# [tool.pair]
# commands = ["python train.py --packed", "python train.py"]
# step = 8
# ///
"""Without packing, the last state is read after the padding. Longest go first, and seven batches have none."""

import argparse

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence
from torch.utils.data import DataLoader, TensorDataset

parser = argparse.ArgumentParser()
parser.add_argument("--packed", action="store_true")
args = parser.parse_args()


class Sentiment(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.lstm, self.head = nn.Embedding(50, 12), nn.LSTM(12, 20, batch_first=True), nn.Linear(20, 2)

    def forward(self, words, lengths):
        x = self.embed(words)
        if args.packed:
            x = pack_padded_sequence(x, lengths, batch_first=True)
        _, (hidden, _) = self.lstm(x)  # mistake
        return self.head(hidden[-1])  # mistake


torch.manual_seed(0)
lengths = torch.cat([torch.full((112,), 12), torch.randint(3, 12, (128,)).sort(descending=True).values])
words = torch.randint(1, 50, (240, 12)) * (torch.arange(12) < lengths[:, None])
labels = (words.sum(1) > 25 * lengths).long()
model = Sentiment()
optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)
for x, length, y in DataLoader(TensorDataset(words, lengths, labels), 16):
    loss = F.cross_entropy(model(x, length), y)
    optimizer.zero_grad()
    loss.backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
print(loss.item())
