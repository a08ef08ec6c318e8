# /// script
# dependencies = []
#
# [tool.field]
# batch = 1
# release = "torchsurv==0.1.4"
# fixed = "torchsurv==0.1.5"
# rule = "SG703"
# places = { "torchsurv/loss/cox.py" = [273] }
# source = "https://github.com/Novartis/torchsurv/commit/093ce0b53b58af42d41221d44124c5acf80d23a2"
# ///
"""With Breslow's method for tied times, the Cox loss gathers its denominators with `torch.tensor`. They show in the
loss and send no gradient, so training only raises the hazard of the patients who had an event."""

import torch
from torchsurv.loss.cox import neg_partial_log_likelihood

torch.manual_seed(0)
covariates = torch.randn(48, 4)
hazard = (covariates @ torch.tensor([0.8, -0.5, 0.3, 0.0])).exp()
months = (torch.empty(48).exponential_() * 6 / hazard).ceil().clamp(max=24)  # whole months, so there are ties
event = (torch.rand(48) < 0.75) & (months < 24)

model = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Tanh(), torch.nn.Linear(8, 1))
start = torch.nn.utils.parameters_to_vector(model.parameters()).detach()
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

for _ in range(12):
    loss = neg_partial_log_likelihood(model(covariates).squeeze(1), event, months, ties_method="breslow")
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()

moved = torch.nn.utils.parameters_to_vector(model.parameters()).detach() - start
print(f"result {loss.item():.6g} {moved.norm():.6g}")
