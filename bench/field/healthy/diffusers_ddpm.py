# /// script
# dependencies = [
#     "accelerate==1.16.0",
#     "datasets==5.2.0",
#     "diffusers==0.44.0",
#     "peft==0.22.0",
#     "sentence-transformers==6.3.0",
#     "transformers==5.27.1",
#     "trl==1.21.0",
# ]
#
# [tool.field]
# batch = 1
# ///
"""Trains an unconditional diffusion UNet on striped images under Accelerate, with an average of the weights."""

import torch
import torch.nn.functional as F
from accelerate import Accelerator
from accelerate.utils import set_seed
from diffusers import DDPMScheduler, UNet2DModel
from diffusers.optimization import get_cosine_schedule_with_warmup
from diffusers.training_utils import EMAModel
from torch.utils.data import DataLoader

set_seed(0)
images = torch.sin(torch.arange(8.0) + 6 * torch.rand(96, 1, 1, 1)).repeat(1, 1, 8, 1)
unet = UNet2DModel(
    sample_size=8,
    in_channels=1,
    out_channels=1,
    layers_per_block=1,
    block_out_channels=(16, 32),
    norm_num_groups=4,
    down_block_types=("DownBlock2D", "AttnDownBlock2D"),
    up_block_types=("AttnUpBlock2D", "UpBlock2D"),
)
diffusion = DDPMScheduler(num_train_timesteps=100, beta_schedule="squaredcos_cap_v2")
ema = EMAModel(unet.parameters(), decay=0.99)
optimizer = torch.optim.AdamW(unet.parameters(), lr=2e-3)
scheduler = get_cosine_schedule_with_warmup(optimizer, 2, 20)
accelerator = Accelerator(cpu=True, gradient_accumulation_steps=2)
loader = DataLoader(images[:80], batch_size=8, shuffle=True)
unet, optimizer, loader, scheduler = accelerator.prepare(unet, optimizer, loader, scheduler)


def denoising_loss(clean):
    noise, timesteps = torch.randn_like(clean), torch.randint(100, (len(clean),))
    return F.mse_loss(unet(diffusion.add_noise(clean, noise, timesteps), timesteps).sample, noise)


for _ in range(4):
    for batch in loader:
        with accelerator.accumulate(unet):
            accelerator.backward(denoising_loss(batch))
            if accelerator.sync_gradients:
                accelerator.clip_grad_norm_(unet.parameters(), 1.0)
            optimizer.step()
            scheduler.step()
            optimizer.zero_grad()
        if accelerator.sync_gradients:
            ema.step(unet.parameters())

ema.copy_to(unet.parameters())
unet.eval()
with torch.no_grad():
    print(f"result {denoising_loss(images[80:]):.6g}")
