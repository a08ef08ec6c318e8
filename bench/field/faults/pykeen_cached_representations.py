# /// script
# dependencies = [
#     "class-resolver==0.0.13",
#     "click==8.1.8",
#     "click-default-group==1.2.4",
#     "dataclasses-json==0.6.7",
#     "docdata==0.0.3",
#     "more-click==0.1.2",
#     "pandas==2.3.3",
#     "pystow==0.4.3",
#     "requests==2.32.5",
#     "scikit-learn==1.9.1",
#     "scipy==1.17.1",
#     "setuptools==80.9.0",
#     "tabulate==0.9.0",
#     "tqdm==4.70.2",
# ]
#
# [tool.field]
# batch = 3
# release = "pykeen==1.5.0"
# fixed = "pykeen==1.6.0"
# rule = "SG501"
# places = { "pykeen/nn/emb.py" = [934, 936, 942, 948, 949] }
# source = "https://github.com/pykeen/pykeen/commit/7a87578f9bdb8fef28307bac1c037e0c177eee7a"
# ///
"""CompGCN caches its representations until the next update of the weights. An evaluation fills that cache without a
graph, and the training step after it takes its loss from there."""

import os
import tempfile

import torch

home = tempfile.TemporaryDirectory()
os.environ["PYSTOW_HOME"] = home.name  # the package makes folders there on import

from pykeen.models import CompGCN  # noqa: E402
from pykeen.triples import CoreTriplesFactory  # noqa: E402

triples = torch.tensor([(head, step, (head + step + 1) % 12) for head in range(12) for step in range(2)])
factory = CoreTriplesFactory.create(triples, create_inverse_triples=True)
model = CompGCN(triples_factory=factory, embedding_dim=8, random_seed=0, preferred_device="cpu")
torch.manual_seed(0)
for weight in model.parameters():
    torch.nn.init.normal_(weight, std=0.5)
start = torch.nn.utils.parameters_to_vector(model.parameters()).detach()
optimizer = torch.optim.SGD(model.parameters(), lr=0.05)

for _ in range(3):
    model.train()
    for _ in range(4):
        loss = torch.nn.functional.cross_entropy(model.score_t(triples[:, :2]), triples[:, 2])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        model.post_parameter_update()
    model.eval()
    with torch.no_grad():
        validation = torch.nn.functional.cross_entropy(model.score_t(triples[:, :2]), triples[:, 2])

moved = torch.nn.utils.parameters_to_vector(model.parameters()).detach() - start
print(f"result {loss.item():.6g} {validation.item():.6g} {moved.norm():.6g}")
