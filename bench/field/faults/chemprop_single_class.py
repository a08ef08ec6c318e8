# /// script
# dependencies = ["lightning==2.6.6", "pandas==2.3.3", "scikit-base==0.12.6", "scikit-learn==1.9.1", "scipy==1.17.1"]
#
# [tool.field]
# batch = 4
# release = "chemprop==2.0.3"
# fixed = "chemprop==2.0.4"
# rule = "SG602"
# places = { "chemprop/nn/loss.py" = [213] }
# source = "https://github.com/chemprop/chemprop/commit/fc1d003091954b5e0e18cfcea94692cb3df0d591"
# ///
"""The binary MCC loss divides zero by zero for a task that has only one class in the batch."""

import sys
from unittest.mock import MagicMock

import torch
from torch.nn.utils import parameters_to_vector

# chemprop imports these to read and split molecules, and none is used here.
UNUSED = """astartes astartes.molecules rdkit rdkit.Chem rdkit.Chem.rdchem rdkit.Chem.rdFingerprintGenerator"""
sys.modules.update((name, MagicMock()) for name in UNUSED.split())

from chemprop.nn import BinaryClassificationFFN, BinaryMCCLoss  # noqa: E402

torch.manual_seed(0)
head = BinaryClassificationFFN(n_tasks=2, input_dim=12, hidden_dim=16)
criterion = BinaryMCCLoss(task_weights=[1.0, 1.0])
start = parameters_to_vector(head.parameters()).detach()
optimizer = torch.optim.SGD(head.parameters(), lr=0.5)

for _ in range(12):
    fingerprints = torch.randn(16, 12)
    active = (fingerprints[:, :2] > torch.tensor([0.0, 1.5])).float()  # few molecules are active in the second assay
    known = torch.ones(16, 2, dtype=torch.bool)
    loss = criterion(head(fingerprints), active, known, torch.ones(16, 1), None, None)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()

moved = (parameters_to_vector(head.parameters()) - start).norm()
print(f"result {loss.item():.6g} {moved.item():.6g}")
