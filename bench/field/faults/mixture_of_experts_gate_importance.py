# /// script
# dependencies = []
#
# [tool.field]
# batch = 1
# release = "mixture-of-experts==0.2.0"
# fixed = "mixture-of-experts==0.2.1"
# rule = "SG101"
# places = { "mixture_of_experts/mixture_of_experts.py" = [136, 142] }
# source = "https://github.com/lucidrains/mixture-of-experts/commit/04201ee9d1add6913032b3cb75c7b59b289b16de"
# ///
"""The inner gate of the two-level mixture masks its softmax output in place, through a second name for it."""

import torch
from mixture_of_experts import HeirarchicalMoE

torch.manual_seed(0)
model = HeirarchicalMoE(dim=8, num_experts=(2, 3), hidden_dim=16)
tokens = torch.randn(4, 12, 8)
target = tokens.roll(1, -1).tanh()
weights = list(model.parameters())
start = torch.nn.utils.parameters_to_vector(weights).detach()
optimizer = torch.optim.SGD(weights, lr=0.05)

for _ in range(10):
    out, balance = model(tokens)
    loss = torch.nn.functional.mse_loss(tokens + out, target) + balance
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()

moved = (torch.nn.utils.parameters_to_vector(weights).detach() - start).norm()
print(f"result {loss.item():.6g} {moved.item():.6g}")
