"""Runs, and its loss falls, but the image tower never learns."""

import torch
from torch import nn


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.image, self.text, self.head = nn.Linear(6, 4), nn.Linear(3, 4), nn.Linear(4, 1)

    def forward(self, image, text):
        seen = self.image(image).detach()
        return self.head((seen + self.text(text)).tanh())


def train(steps):
    torch.manual_seed(0)
    net = Net()
    optimizer = torch.optim.SGD(net.parameters(), lr=0.1)
    for _ in range(steps):
        image, text = torch.randn(16, 6), torch.randn(16, 3)
        loss = (net(image, text) - image[:, :1] - text[:, :1]).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    return loss.item()


if __name__ == "__main__":
    print(f"loss {train(20):.3f}")
