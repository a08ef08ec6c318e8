# /// script
# dependencies = ["pystoi==0.4.1", "scipy==1.16.3"]
#
# [tool.field]
# batch = 2
# release = "torch-stoi==0.2.2"
# fixed = "torch-stoi==0.2.3"
# rule = "SG602"
# places = { "torch_stoi/stoi.py" = [207] }
# source = "https://github.com/mpariente/pytorch_stoi/commit/97487fa6227b9bd88a7a01773f630f1647e2a80b"
# ///
"""The STOI loss averages over the segments that hold speech. A clip with one short word has no whole segment, and the
average is 0 / 0.
"""

import sys
from types import ModuleType

import torch
from torch.nn.utils import parameters_to_vector

sys.modules["torchaudio"] = ModuleType("torchaudio")  # imported for resampling, which is off here

from torch_stoi import NegSTOILoss  # noqa: E402

torch.manual_seed(0)
net = torch.nn.Sequential(torch.nn.Conv1d(1, 4, 9, padding=4), torch.nn.Tanh(), torch.nn.Conv1d(4, 1, 9, padding=4))
start = parameters_to_vector(net.parameters()).detach()
optimizer = torch.optim.SGD(net.parameters(), lr=0.05)
criterion = NegSTOILoss(sample_rate=10000, do_resample=False)
time = torch.arange(8000) / 10000

for step in range(8):
    syllables = 1.2 + torch.sin(time * (20 + 10 * torch.rand(3, 1)))
    clean = 0.3 * syllables * torch.randn(3, 8000)
    if step % 3 == 1:
        clean[2, 2000:] = 0  # one short word, padded to the length of the batch
    noisy = clean + 0.3 * torch.randn_like(clean)
    loss = criterion(net(noisy[:, None])[:, 0], clean).mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()

moved = (parameters_to_vector(net.parameters()) - start).norm()
print(f"result {loss.item():.6g} {moved.item():.6g}")
