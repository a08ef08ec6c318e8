# /// script
# dependencies = []
#
# [tool.pair]
# commands = ["python train.py", "python train.py --accumulate 2"]
# step = 1
# cause = "factor"
# ///
"""Accumulation counts the labels before they are shifted, 32 for 31, so the gradient is 3% too small."""

import argparse

import torch
import torch.nn.functional as F
from torch import nn

parser = argparse.ArgumentParser()
parser.add_argument("--accumulate", type=int, default=1)
args = parser.parse_args()

torch.manual_seed(0)
tokens = torch.randint(1, 4, (15, 8, 32)).cumsum(-1) % 48
embed, head = nn.Embedding(48, 32), nn.Linear(32, 48)
layer = nn.TransformerEncoderLayer(32, 4, 64, 0.0, "gelu", batch_first=True, norm_first=True)
optimizer = torch.optim.SGD(nn.ModuleList([embed, layer, head]).parameters(), lr=0.1, momentum=0.9)
future = nn.Transformer.generate_square_subsequent_mask(31)
for batch in tokens:
    for x in batch.chunk(args.accumulate):
        with torch.autocast("cpu", dtype=torch.bfloat16):
            logits = head(layer(embed(x[:, :-1]), future, is_causal=True)).flatten(0, 1)
            if args.accumulate == 1:
                loss = F.cross_entropy(logits, x[:, 1:].flatten())
            else:
                loss = F.cross_entropy(logits, x[:, 1:].flatten(), reduction="sum") / batch.numel()  # mistake
        loss.backward()
    optimizer.step()
    optimizer.zero_grad()
print(loss.item())
