# /// script
# dependencies = ["requests==2.32.5", "pyparsing==3.2.5", "scikit-learn==1.9.1", "scipy==1.17.1", "tqdm==4.70.2"]
#
# [tool.field]
# batch = 3
# release = "torch-geometric==2.3.1"
# fixed = "torch-geometric==2.4.0"
# rule = "SG201"
# places = { "torch_geometric/nn/to_hetero_with_bases_transformer.py" = [397, 398, 399] }
# source = "https://github.com/pyg-team/pytorch_geometric/commit/50cbd435d06803e64f3d131ef692499c0cfac09a"
# ///
"""A model from `to_hetero_with_bases` writes its projections of the node features back into the caller's dictionary.
The next step takes them for its inputs, with the graph of the step before."""

import typing

import torch
from torch_geometric.nn import SAGEConv, to_hetero_with_bases

# The package's tracer takes these names from a module of torch that no longer imports them.
for name in ("List", "Union"):
    setattr(torch.fx._symbolic_trace, name, getattr(typing, name))


class Network(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = SAGEConv(8, 8)
        self.head = torch.nn.Linear(8, 3)

    def forward(self, x, edge_index):
        return self.head(self.conv(x, edge_index).relu())


torch.manual_seed(0)
features = {"user": torch.randn(20, 8), "shop": torch.randn(20, 8)}
visits = torch.randint(20, (2, 60))
edges = {("user", "visits", "shop"): visits, ("shop", "serves", "user"): visits.flip(0)}
labels = features["user"][:, :3].argmax(1)

model = to_hetero_with_bases(Network(), (list(features), list(edges)), num_bases=2, in_channels={"x": 8})
with torch.no_grad():
    model(dict(features), edges)  # gives the lazy layers their shapes
start = torch.nn.utils.parameters_to_vector(model.parameters()).detach()
optimizer = torch.optim.SGD(model.parameters(), lr=0.2)

for _ in range(12):
    loss = torch.nn.functional.cross_entropy(model(features, edges)["user"], labels)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()

moved = torch.nn.utils.parameters_to_vector(model.parameters()).detach() - start
print(f"result {loss.item():.6g} {moved.norm():.6g}")
