# /// script
# dependencies = ["geoopt==0.5.1"]
#
# [tool.field]
# batch = 1
# ///
"""Embeds a binary tree in the Poincare ball with Riemannian Adam and negative sampling."""

import geoopt
import torch
import torch.nn.functional as F

torch.manual_seed(0)
nodes = 63
children = torch.arange(1, nodes)
parents = (children - 1) // 2
unrelated = 1 - torch.eye(nodes, dtype=torch.float64)
unrelated[children, parents] = unrelated[parents, children] = 0

ball = geoopt.PoincareBall(c=1.0).double()
points = geoopt.ManifoldParameter(ball.expmap0(0.05 * torch.randn(nodes, 4, dtype=torch.float64)), manifold=ball)
optimizer = geoopt.optim.RiemannianAdam([points], lr=5e-2, stabilize=10)

for _ in range(30):
    candidates = torch.cat([parents[:, None], torch.multinomial(unrelated[children], 8)], dim=1)
    distances = ball.dist(points[children, None], points[candidates])
    loss = F.cross_entropy(-distances, torch.zeros_like(children))
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()

with torch.no_grad():
    print(f"result {loss:.6g} {ball.dist(points[children], points[parents]).mean():.6g}")
