import argparse

import torch
import torch.nn.functional as F
from torch import nn

parser = argparse.ArgumentParser()
parser.add_argument("--accumulate", type=int, default=1)
args = parser.parse_args()

torch.manual_seed(0)
tagger = nn.Sequential(nn.Embedding(20, 8), nn.Linear(8, 5))
optimizer = torch.optim.AdamW(tagger.parameters(), lr=0.01)
for words in torch.randint(20, (10, 8, 12)):
    tags = (words % 5).masked_fill(torch.arange(12) >= torch.randint(2, 13, (8, 1)), -100)
    for some_words, their_tags in zip(words.chunk(args.accumulate), tags.chunk(args.accumulate), strict=True):
        with torch.autocast("cpu", dtype=torch.bfloat16):
            logits = tagger(some_words)
        loss = F.cross_entropy(logits.float().flatten(0, 1), their_tags.flatten())
        (loss / args.accumulate).backward()
    optimizer.step()
    optimizer.zero_grad()
