"""A causal Transformer on sequences of uneven length, in the configurations that compare_cost.py compares."""

import argparse

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

parser = argparse.ArgumentParser()
parser.add_argument("--width", type=int, default=192)
parser.add_argument("--steps", type=int, default=40)
parser.add_argument("--accumulate", type=int, default=1)
parser.add_argument("--mean-of-means", action="store_true", help="the mistake: weigh all micro-batches alike")
parser.add_argument("--checkpoint", action="store_true")
parser.add_argument("--autocast", action="store_true")
args = parser.parse_args()
WORDS, LENGTH, BATCH, LAYERS = 1000, 64, 16, 4


class LanguageModel(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.words, self.positions = nn.Embedding(WORDS, width), nn.Embedding(LENGTH, width)
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(width, 4, 4 * width, 0.0, "gelu", batch_first=True, norm_first=True)
            for _ in range(LAYERS)
        )
        self.norm, self.head = nn.LayerNorm(width), nn.Linear(width, WORDS)

    def forward(self, tokens):
        hidden = self.words(tokens) + self.positions.weight
        future = nn.Transformer.generate_square_subsequent_mask(LENGTH)
        for layer in self.layers:
            if args.checkpoint:
                hidden = checkpoint(layer, hidden, future, is_causal=True, use_reentrant=False)
            else:
                hidden = layer(hidden, future, is_causal=True)
        return self.head(self.norm(hidden))


torch.manual_seed(0)
model = LanguageModel(args.width)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
for _ in range(args.steps):
    tokens = (torch.randint(WORDS, (BATCH, 1)) + torch.randint(1, 4, (BATCH, LENGTH + 1)).cumsum(1)) % WORDS
    labels = tokens[:, 1:].masked_fill(torch.arange(LENGTH) >= torch.randint(8, LENGTH, (BATCH, 1)), -100)
    for x, y in zip(tokens[:, :-1].chunk(args.accumulate), labels.chunk(args.accumulate), strict=True):
        count = (y >= 0).sum() * args.accumulate if args.mean_of_means else (labels >= 0).sum()
        with torch.autocast("cpu", dtype=torch.bfloat16, enabled=args.autocast):
            loss = F.cross_entropy(model(x).flatten(0, 1), y.flatten(), reduction="sum") / count
        loss.backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()
print(sum(parameter.numel() for parameter in model.parameters()), "parameters")
