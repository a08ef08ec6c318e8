# /// script
# dependencies = ["torch-geometric==2.8.1"]
#
# [tool.field]
# batch = 2
# ///
"""Trains a variational graph autoencoder to predict held-out links."""

import torch
from torch_geometric import seed_everything
from torch_geometric.data import Data
from torch_geometric.nn import VGAE, GCNConv
from torch_geometric.transforms import RandomLinkSplit
from torch_geometric.utils import stochastic_blockmodel_graph


class Encoder(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.shared = GCNConv(10, 24)
        self.mean = GCNConv(24, 8)
        self.log_std = GCNConv(24, 8)

    def forward(self, x, edge_index):
        hidden = self.shared(x, edge_index).relu()
        return self.mean(hidden, edge_index), self.log_std(hidden, edge_index)


seed_everything(0)
edges = stochastic_blockmodel_graph([25] * 4, 0.01 + 0.25 * torch.eye(4))
features = 0.5 * (torch.randn(4, 10).repeat_interleave(25, dim=0) + torch.randn(100, 10))
split = RandomLinkSplit(
    num_val=0.05, num_test=0.15, is_undirected=True, split_labels=True, add_negative_train_samples=False
)
train, _, test = split(Data(x=features, edge_index=edges))

model = VGAE(Encoder())
optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)
for _ in range(30):
    optimizer.zero_grad()
    z = model.encode(train.x, train.edge_index)
    loss = model.recon_loss(z, train.pos_edge_label_index) + model.kl_loss() / train.num_nodes
    loss.backward()
    optimizer.step()

model.eval()
with torch.no_grad():
    z = model.encode(test.x, test.edge_index)
    held_out = model.recon_loss(z, test.pos_edge_label_index, test.neg_edge_label_index)
print(f"result {loss.item():.6g} {held_out:.6g}")
