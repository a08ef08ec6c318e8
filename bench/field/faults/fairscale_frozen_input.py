# /// script
# dependencies = []
#
# [tool.field]
# batch = 3
# release = "fairscale==0.3.7"
# fixed = "fairscale==0.3.8"
# rule = "SG821"
# places = { "fairscale/nn/checkpoint/checkpoint_activations.py" = [103, 150, 233] }
# source = "https://github.com/facebookresearch/fairscale/commit/df7db85cef7f9c30a5b821007754b96eb1f977b6"
# ///
"""`checkpoint_wrapper` joins the graph only through the module's inputs. A wrapped block that reads the data gets no
gradient, and only the layers after it learn.
"""

import torch
from fairscale.nn.checkpoint import checkpoint_wrapper
from torch.nn.utils import parameters_to_vector

torch.manual_seed(0)
encoder = torch.nn.Sequential(torch.nn.Linear(6, 16), torch.nn.Tanh(), torch.nn.Linear(16, 16), torch.nn.Tanh())
net = torch.nn.Sequential(checkpoint_wrapper(encoder), torch.nn.Linear(16, 1))
start = parameters_to_vector(encoder.parameters()).detach()
optimizer = torch.optim.SGD(net.parameters(), lr=0.1)

for _ in range(15):
    x = torch.randn(32, 6)
    loss = (net(x) - x[:, :2].sum(1, keepdim=True).sin()).square().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()

moved = (parameters_to_vector(encoder.parameters()) - start).norm()
print(f"result {loss.item():.6g} {moved.item():.6g}")
