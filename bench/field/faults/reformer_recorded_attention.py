# /// script
# dependencies = ["revtorch==0.2.4"]
#
# [tool.field]
# batch = 4
# release = "reformer-pytorch==0.12.1"
# fixed = "reformer-pytorch==0.12.2"
# rule = "SG861"
# places = { "reformer_pytorch/recorder.py" = [39, 40] }
# source = "https://github.com/lucidrains/reformer-pytorch/commit/f6f1e89a2465a44a772a3f504798cee6ca278c25"
# ///
"""The recorder keeps the attention map of every forward pass, each with its graph."""

import sys
import types

import torch


def scatter_sum(values, index):
    return values.new_zeros(len(values), int(index.max()) + 1).scatter_add(1, index, values)


# torch_scatter has to be compiled, and this is all that is needed of it.
sys.modules["torch_scatter"] = types.SimpleNamespace(scatter_sum=scatter_sum)

from reformer_pytorch import LSHSelfAttention, Recorder  # noqa: E402

torch.manual_seed(0)
attention = LSHSelfAttention(16, heads=2, bucket_size=4, n_hashes=2)
model = Recorder(torch.nn.Sequential(torch.nn.Embedding(12, 16), attention, torch.nn.Linear(16, 12)))
start = torch.nn.utils.parameters_to_vector(model.parameters()).detach()
optimizer = torch.optim.SGD(model.parameters(), lr=0.5)

for _ in range(12):
    tokens = (torch.randint(12, (8, 1)) + torch.arange(16)) % 12
    loss = torch.nn.functional.cross_entropy(model(tokens).transpose(1, 2), tokens)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()

moved = torch.nn.utils.parameters_to_vector(model.parameters()).detach() - start
graphs = sum(entry["attn"].grad_fn is not None for step in model.recordings.values() for entry in step)
print(f"result {graphs} {loss.item():.6g} {moved.norm():.6g}")
