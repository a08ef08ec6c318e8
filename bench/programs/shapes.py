"""Correct loops of unusual shapes. Prints its CPU time, its peak memory and a result, as JSON.

shapes.py SHAPE
"""

import json
import resource
import sys
import time

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

torch.manual_seed(0)


def without_an_optimizer():
    weight, x = torch.ones(4, requires_grad=True), torch.ones(4)
    for _ in range(20_000):
        (gradient,) = torch.autograd.grad((weight * x).square().sum(), weight)
        with torch.no_grad():
            weight -= 1e-4 * gradient
    return weight


def never_steps():
    net = nn.Sequential(*(nn.Linear(8, 8) for _ in range(8)))
    optimizer = torch.optim.SGD(net.parameters(), 1e-5)
    for _ in range(6000):
        net(torch.randn(4, 8)).square().mean().backward()
    optimizer.step()
    return net[0].weight


def never_calls_backward():
    weight, total = torch.ones(4, requires_grad=True), torch.zeros(4)
    for _ in range(200_000):
        total += (weight * 2).tanh().detach()
    return total


def prepares_data_first():
    total = torch.zeros(4)
    for _ in range(1_000_000):
        total = total + 1
    return total + never_steps().sum()


def one_long_graph():
    weight = torch.full((4,), 0.5, requires_grad=True)
    optimizer = torch.optim.SGD([weight], 0.1)
    for _ in range(2):
        state = torch.ones(4)
        for _ in range(50_000):
            state = (state * weight + 1).tanh()
        optimizer.zero_grad()
        state.sum().backward()
        optimizer.step()
    return weight


def one_long_step():
    net = nn.Sequential(nn.Linear(8, 32), nn.Tanh(), nn.Linear(32, 32), nn.Tanh(), nn.Linear(32, 8))
    x = torch.randn(64, 8)
    optimizer = torch.optim.LBFGS(net.parameters(), 0.01, 3000, tolerance_grad=0, tolerance_change=0, history_size=10)

    def closure():
        optimizer.zero_grad()
        loss = (net(x) - x.sin()).square().mean()
        loss.backward()
        return loss

    optimizer.step(closure)
    return net[0].weight


def a_new_graph_at_every_step():
    layer = nn.Linear(8, 8)
    optimizer = torch.optim.SGD(layer.parameters(), 0.01)
    for step in range(600):
        x = torch.randn(4, 8)
        for _ in range(1 + step // 2):
            x = layer(x).tanh()
        optimizer.zero_grad()
        x.square().mean().backward()
        optimizer.step()
    return layer.weight


def checkpointed_attention():
    layers = nn.ModuleList(nn.Linear(32, 32) for _ in range(8))
    optimizer = torch.optim.SGD(layers.parameters(), 0.01)
    future = torch.ones(1024, 1024).triu(1).bool()

    def block(layer, x):
        scores = (layer(x) @ x.mT / 32**0.5).masked_fill(future, float("-inf"))
        return x + 0.1 * scores.softmax(-1) @ x

    for _ in range(3):
        x = torch.randn(10, 1024, 32)
        for layer in layers:
            x = checkpoint(block, layer, x, use_reentrant=False)
        optimizer.zero_grad()
        x.square().mean().backward()
        optimizer.step()
    return layers[0].weight


def large_logits():
    head = nn.Linear(32, 30_000)
    optimizer = torch.optim.SGD(head.parameters(), 0.01)
    for _ in range(4):
        loss = nn.functional.cross_entropy(head(torch.randn(2048, 32)), torch.randint(30_000, (2048,)))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    return head.weight


if __name__ == "__main__":
    result = globals()[sys.argv[1]]().sum().item()
    memory = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    print(json.dumps({"seconds": time.process_time(), "memory": memory, "result": result}))
