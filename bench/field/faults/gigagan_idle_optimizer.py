# /// script
# dependencies = ["accelerate==1.10.1", "beartype==0.21.0", "einops==0.8.2", "kornia==0.7.0", "tqdm==4.67.1"]
#
# [tool.field]
# batch = 4
# release = "gigagan-pytorch==0.2.12"
# fixed = "gigagan-pytorch==0.2.14"
# rule = "SG702"
# places = { "gigagan_pytorch/gigagan_pytorch.py" = [1878, 2140, 2345] }
# source = "https://github.com/lucidrains/gigagan-pytorch/commit/154da3013c8215edc5cd167f7a0b1d394db16b67"
# ///
"""The vision-aided discriminator gets gradients and has an optimizer, but nothing steps that optimizer."""

import itertools
import sys
from unittest.mock import MagicMock

import torch
from torch.nn.utils import parameters_to_vector

# The package imports these for pretrained CLIP, image files, averaged weights and its logs, and none is needed here.
UNUSED = "ema_pytorch numerize open_clip PIL torchvision"
sys.modules.update((name, MagicMock()) for name in UNUSED.split())

from gigagan_pytorch import GigaGAN  # noqa: E402
from gigagan_pytorch.open_clip import OpenClipAdapter  # noqa: E402


class SmallEncoder(OpenClipAdapter):
    """Frozen random features of image patches, in place of pretrained CLIP."""

    def __init__(self):
        torch.nn.Module.__init__(self)
        self._dim_image_latent = 8
        self.patches = torch.nn.Conv2d(3, 8, 4, stride=4).requires_grad_(False)

    def embed_images(self, images):
        tokens = self.patches(images).tanh().flatten(2).mT
        pooled = tokens.mean(1, keepdim=True)
        return pooled[:, 0], torch.cat([pooled, tokens], 1)[None]


torch.manual_seed(0)
size = {"image_size": 16, "dim_capacity": 2, "dim_max": 8, "unconditional": True}
gan = GigaGAN(
    generator={**size, "style_network": {"dim": 8, "depth": 1}, "dim_latent": 8, "self_attn_resolutions": ()},
    discriminator={**size, "attn_resolutions": (), "multiscale_input_resolutions": (8,)},
    vision_aided_discriminator={"clip": SmallEncoder(), "layer_indices": (-1,), "unconditional": True},
    learning_rate=2e-3,
    create_ema_generator_at_init=False,
)
start = parameters_to_vector(gan.VD.parameters()).detach()
batches = (torch.nn.functional.interpolate(torch.rand(4, 3, 2, 2), size=16) for _ in itertools.count())

for _ in range(8):
    losses = gan.train_discriminator_step(batches)
    gan.train_generator_step(batch_size=4)

moved = (parameters_to_vector(gan.VD.parameters()) - start).norm()
print(f"result {losses.vision_aided_divergence:.6g} {moved.item():.6g}")
