# /// script
# dependencies = [
#     "huggingface-hub==0.36.0", "HyperPyYAML==1.2.2", "joblib==1.5.2",
#     "scipy==1.16.3", "sentencepiece==0.2.1", "tqdm==4.67.1",
# ]
#
# [tool.field]
# batch = 2
# release = "speechbrain==1.0.0"
# fixed = "speechbrain==1.0.1"
# rule = "SG101"
# places = { "speechbrain/processing/features.py" = [1037] }
# source = "https://github.com/speechbrain/speechbrain/commit/eb9c95e30c015c3c4c98338157afae3af8761f7d"
# ///
"""Normalising by sentence writes each result back into the input, which a trained front end has saved for backward."""

import sys
from unittest.mock import MagicMock

import torch
from torch.nn.utils import parameters_to_vector

# speechbrain imports torchaudio to read files, and none is read here.
sys.modules["torchaudio"] = sys.modules["torchaudio.transforms"] = MagicMock(__version__="2.2.0")

from speechbrain.processing.features import InputNormalization  # noqa: E402

torch.manual_seed(0)
front_end = torch.nn.Sequential(torch.nn.Linear(10, 8), torch.nn.Tanh())
head = torch.nn.Linear(8, 3)
net = torch.nn.ModuleList([front_end, head])
start = parameters_to_vector(net.parameters()).detach()
optimizer = torch.optim.SGD(net.parameters(), lr=0.2)
normalize = InputNormalization(norm_type="sentence")
lengths = torch.tensor([1.0, 0.9, 0.75, 0.5])
spoken = torch.arange(20) < 20 * lengths[:, None]

for _ in range(10):
    frames = torch.randn(4, 20, 10) * spoken[..., None]
    phones = frames[..., :3].argmax(-1)
    logits = head(normalize(front_end(frames), lengths))
    loss = torch.nn.functional.cross_entropy(logits[spoken], phones[spoken])
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()

moved = (parameters_to_vector(net.parameters()) - start).norm()
print(f"result {loss.item():.6g} {moved.item():.6g}")
