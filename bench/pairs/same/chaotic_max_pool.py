# /// script
# dependencies = []
#
# [tool.pair]
# commands = ["python train.py", "python train.py --unfold"]
# ///
"""ReLU and max-pooling at a rate at the edge of stability, with convolutions as such or as products of patches."""

import argparse

import torch
import torch.nn.functional as F
from torch import nn

parser = argparse.ArgumentParser()
parser.add_argument("--unfold", action="store_true")
args = parser.parse_args()


class Unfolded(nn.Conv2d):
    def forward(self, x):
        patches = F.unfold(x, 3, padding=1)
        return (self.weight.flatten(1) @ patches + self.bias[:, None]).unflatten(2, x.shape[2:])


torch.manual_seed(0)
labels = torch.randint(10, (50, 32))
images = torch.randn(10, 3, 8, 8)[labels] + torch.randn(50, 32, 3, 8, 8)
conv = Unfolded if args.unfold else nn.Conv2d
layers = []
for inputs, outputs in ((3, 16), (16, 24), (24, 32)):
    layers += [conv(inputs, outputs, 3, padding=1), nn.GroupNorm(4, outputs), nn.ReLU(), nn.MaxPool2d(2)]
model = nn.Sequential(*layers, nn.Flatten(), nn.Linear(32, 10))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
for x, y in zip(images, labels, strict=True):
    with torch.autocast("cpu", torch.bfloat16):
        loss = F.cross_entropy(model(x), y)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
print(loss.item())
