# /// script
# dependencies = []
#
# [tool.field]
# batch = 4
# release = "pytorch-ignite==0.3.0"
# fixed = "pytorch-ignite==0.4.0.post1"
# rule = "SG861"
# places = { "ignite/metrics/running_average.py" = [80, 106] }
# source = "https://github.com/pytorch/ignite/commit/d4b33916bd6c8c47fb3dcb72089fe33fd0e8cd63"
# ///
"""The running average of a step's output takes the loss tensor as it is, so the average holds the graph of every step
of the epoch."""

import torch
from ignite.engine import Engine
from ignite.metrics import RunningAverage

torch.manual_seed(0)
inputs = torch.randn(12, 16, 4)
batches = [(x, x.sin().sum(1, keepdim=True)) for x in inputs]
model = torch.nn.Sequential(torch.nn.Linear(4, 16), torch.nn.Tanh(), torch.nn.Linear(16, 1))
start = torch.nn.utils.parameters_to_vector(model.parameters()).detach()
optimizer = torch.optim.SGD(model.parameters(), lr=0.05)


def step(engine, batch):
    x, y = batch
    loss = (model(x) - y).square().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    return loss


trainer = Engine(step)
average = RunningAverage(output_transform=lambda loss: loss)
average.attach(trainer, "loss")
state = trainer.run(batches, max_epochs=1)

has_graph = average.compute().grad_fn is not None
moved = torch.nn.utils.parameters_to_vector(model.parameters()).detach() - start
print(f"result {int(has_graph)} {state.metrics['loss']:.6g} {moved.norm():.6g}")
