# /// script
# dependencies = []
#
# [tool.pair]
# commands = ["python train.py", "python train.py --workers"]
# ///
"""A head is trained and then the whole network, with images scaled in the loop or by the dataset in two workers."""

import argparse

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, Dataset

parser = argparse.ArgumentParser()
parser.add_argument("--workers", action="store_true")
args = parser.parse_args()


class Images(Dataset):
    def __len__(self):
        return len(labels)

    def __getitem__(self, index):
        image = pixels[index].float()
        return (image - 127.5) / 63.75 if args.workers else image, labels[index]


torch.manual_seed(0)
labels = torch.randint(5, (200,))
pixels = (torch.randint(128, (5, 1, 8, 8))[labels] + torch.randint(128, (200, 1, 8, 8))).byte()
body = nn.Sequential(nn.Conv2d(1, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten())
model = nn.Sequential(body, nn.Dropout(0.1), nn.Linear(72, 5))
workers = {"num_workers": 2, "multiprocessing_context": "fork"} if args.workers else {}
loader = DataLoader(Images(), 16, shuffle=True, **workers)
for frozen in (True, False):
    body.requires_grad_(not frozen).train(not frozen)
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    optimizer = torch.optim.SGD(weights, lr=0.1, momentum=0.9) if frozen else torch.optim.AdamW(weights, lr=1e-3)
    for x, y in loader:
        loss = F.cross_entropy(model(x if args.workers else (x / 255 - 0.5) / 0.25), y)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
print(loss.item())
