# /// script
# dependencies = ["torch-geometric==2.8.1"]
#
# [tool.field]
# batch = 1
# ///
"""Trains a graph attention network to label the nodes of a graph with three communities from a part of the labels."""

import torch
import torch.nn.functional as F
from torch_geometric import seed_everything
from torch_geometric.data import Data
from torch_geometric.nn import GAT
from torch_geometric.transforms import RandomNodeSplit
from torch_geometric.utils import stochastic_blockmodel_graph

seed_everything(0)
labels = torch.arange(3).repeat_interleave(40)
edges = stochastic_blockmodel_graph([40, 40, 40], 0.02 + 0.13 * torch.eye(3))
graph = Data(x=torch.randn(3, 12)[labels] + 2 * torch.randn(120, 12), edge_index=edges, y=labels)
graph = RandomNodeSplit(num_val=30, num_test=30)(graph)

model = GAT(12, 16, num_layers=2, out_channels=3, heads=4, dropout=0.3, act="elu", v2=True)
optimizer = torch.optim.Adam(model.parameters(), lr=1e-2, weight_decay=5e-4)
scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.5, patience=3)


@torch.no_grad()
def evaluate(mask):
    model.eval()
    return F.cross_entropy(model(graph.x, graph.edge_index)[mask], graph.y[mask]).item()


for _ in range(25):
    model.train()
    optimizer.zero_grad()
    logits = model(graph.x, graph.edge_index)
    F.cross_entropy(logits[graph.train_mask], graph.y[graph.train_mask]).backward()
    optimizer.step()
    scheduler.step(evaluate(graph.val_mask))
print(f"result {evaluate(graph.val_mask):.6g} {evaluate(graph.test_mask):.6g}")
