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
# batch = 2
# ///
"""Trains LoRA adapters on a latent diffusion UNet with a frozen autoencoder and text encoder and min-SNR weights."""

import torch
from diffusers import AutoencoderKL, DDPMScheduler, UNet2DConditionModel
from diffusers.training_utils import compute_snr
from peft import LoraConfig
from transformers import CLIPTextConfig, CLIPTextModel, set_seed

set_seed(0)
images = torch.nn.functional.interpolate(2 * torch.rand(72, 3, 2, 2) - 1, size=8, mode="bilinear")
captions = torch.nn.functional.pad(torch.randint(3, 20, (72, 5)), (0, 1), value=2)
vae = AutoencoderKL(block_out_channels=(8,), norm_num_groups=4, sample_size=8)
text_config = CLIPTextConfig(
    vocab_size=20,
    hidden_size=16,
    intermediate_size=32,
    num_hidden_layers=1,
    num_attention_heads=2,
    bos_token_id=0,
    eos_token_id=2,
)
text_encoder = CLIPTextModel(text_config)
unet = UNet2DConditionModel(
    sample_size=8,
    block_out_channels=(16, 16),
    layers_per_block=1,
    norm_num_groups=4,
    cross_attention_dim=16,
    attention_head_dim=2,
    down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"),
    up_block_types=("UpBlock2D", "CrossAttnUpBlock2D"),
)
for part in (vae, text_encoder, unet):
    part.requires_grad_(False).eval()
targets = ["to_q", "to_k", "to_v", "to_out.0"]
unet.add_adapter(LoraConfig(r=4, lora_alpha=4, init_lora_weights="gaussian", target_modules=targets))
unet.train()
adapters = [p for p in unet.parameters() if p.requires_grad]
optimizer = torch.optim.AdamW(adapters, lr=5e-3)
diffusion = DDPMScheduler(beta_schedule="scaled_linear", beta_start=0.00085, beta_end=0.012)

for pixels, tokens in zip(images.split(4), captions.split(4), strict=True):
    latents = vae.encode(pixels).latent_dist.sample() * vae.config.scaling_factor
    noise, timesteps = torch.randn_like(latents), torch.randint(1000, (4,))
    predicted = unet(diffusion.add_noise(latents, noise, timesteps), timesteps, text_encoder(tokens)[0]).sample
    snr = compute_snr(diffusion, timesteps)
    loss = ((predicted - noise).square().mean(dim=(1, 2, 3)) * snr.clamp(max=5.0) / snr).mean()
    loss.backward()
    torch.nn.utils.clip_grad_norm_(adapters, 1.0)
    optimizer.step()
    optimizer.zero_grad()
print(f"result {loss.item():.6g}")
