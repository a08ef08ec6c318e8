# /// script
# dependencies = ["einops==0.8.2", "einops-exts==0.0.4", "rotary-embedding-torch==0.1.5", "tqdm==4.67.1"]
#
# [tool.field]
# batch = 4
# release = "dalle2-pytorch==0.23.7"
# fixed = "dalle2-pytorch==0.23.8"
# rule = "SG101"
# places = { "dalle2_pytorch/dalle2_pytorch.py" = [902, 903, 913] }
# source = "https://github.com/lucidrains/DALLE2-pytorch/commit/f9882077188e9846ebf67bd78b2f8621754232ab"
# ///
"""The prior network picks its padding tokens with a mask, then overwrites that mask for classifier-free guidance."""

import sys
from unittest.mock import MagicMock

import torch
from torch.nn.utils import parameters_to_vector

# The package imports these for its image models, tokenizer and trainers, and none is used here.
UNUSED = """accelerate coca_pytorch ema_pytorch ftfy kornia kornia.augmentation kornia.filters pytorch_warmup regex
resize_right torchvision torchvision.transforms vector_quantize_pytorch x_clip"""
sys.modules.update((name, MagicMock()) for name in UNUSED.split())

from dalle2_pytorch import DiffusionPrior, DiffusionPriorNetwork  # noqa: E402

torch.manual_seed(0)
network = DiffusionPriorNetwork(dim=16, num_timesteps=20, max_text_len=6, depth=1, dim_head=8, heads=2)
prior = DiffusionPrior(network, image_embed_dim=16, timesteps=20, cond_drop_prob=0.25)
start = parameters_to_vector(prior.parameters()).detach()
optimizer = torch.optim.SGD(prior.parameters(), lr=0.05)

for _ in range(10):
    words = torch.randn(8, 5, 16) * (torch.arange(5) < torch.randint(2, 6, (8, 1)))[..., None]
    caption = words.sum(1) / 2
    loss = prior(text_embed=caption, text_encodings=words, image_embed=caption.roll(1, 1).tanh())
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()

moved = (parameters_to_vector(prior.parameters()) - start).norm()
print(f"result {loss.item():.6g} {moved.item():.6g}")
