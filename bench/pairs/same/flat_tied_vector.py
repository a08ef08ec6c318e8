# /// script
# dependencies = []
#
# [tool.pair]
# commands = ["python train.py", "python train.py --flat"]
# ///
"""A model with a tied head and clipping, trained as a module or through views of one flat vector."""

import argparse

import torch
import torch.nn.functional as F
from torch import nn

parser = argparse.ArgumentParser()
parser.add_argument("--flat", action="store_true")
args = parser.parse_args()


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.mix, self.norm = nn.Embedding(30, 12), nn.Linear(36, 12), nn.LayerNorm(12)
        self.head = nn.Linear(12, 30, bias=False)
        self.head.weight = self.embed.weight

    def forward(self, context):
        return self.head(self.norm(F.gelu(self.mix(self.embed(context).flatten(1)))))


torch.manual_seed(0)
contexts = torch.randint(30, (30, 32, 3))
model = Model()
named = dict(model.named_parameters())
flat = nn.Parameter(nn.utils.parameters_to_vector(named.values()).detach())
weights = [flat] if args.flat else list(named.values())
optimizer = torch.optim.AdamW(weights, lr=0.01)
for context in contexts:
    if args.flat:
        pieces = flat.split([weight.numel() for weight in named.values()])
        views = {name: piece.view_as(named[name]) for name, piece in zip(named, pieces, strict=True)}
        logits = torch.func.functional_call(model, views, context)
    else:
        logits = model(context)
    loss = F.cross_entropy(logits, context.amax(1))
    optimizer.zero_grad()
    loss.backward()
    nn.utils.clip_grad_norm_(weights, 1.0)
    optimizer.step()
print(loss.item())
