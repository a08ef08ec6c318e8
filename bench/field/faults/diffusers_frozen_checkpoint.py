# /// script
# dependencies = ["huggingface-hub==0.16.4", "importlib-metadata==8.7.0", "pillow==11.3.0", "regex==2024.11.6"]
#
# [tool.field]
# batch = 1
# release = "diffusers==0.16.1"
# fixed = "diffusers==0.17.0"
# rule = "SG821"
# places = { "diffusers/models/unet_2d_blocks.py" = [858, 859, 948, 1849, 1850, 1934] }
# source = "https://github.com/huggingface/diffusers/commit/15f1bab13bf3d9ca956d2398e1f550c840fa2bb1"
# ///
"""The UNet's blocks use reentrant checkpoints. When only the cross-attention is tuned, the first of them has no input
that requires grad, so its weights silently stay as they are.
"""

import torch
from diffusers import UNet2DConditionModel

torch.manual_seed(0)
model = UNet2DConditionModel(
    block_out_channels=(8, 16),
    layers_per_block=1,
    down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"),
    cross_attention_dim=8,
    attention_head_dim=2,
    norm_num_groups=4,
    up_block_types=("UpBlock2D", "CrossAttnUpBlock2D"),
)
for name, weight in model.named_parameters():
    weight.requires_grad_("attn2" in name)
model.enable_gradient_checkpointing()
latents, text = torch.randn(2, 4, 8, 8), torch.randn(2, 5, 8)
weights = [p for p in model.parameters() if p.requires_grad]
start = torch.nn.utils.parameters_to_vector(weights).detach()
optimizer = torch.optim.SGD(weights, lr=0.5)

for _ in range(6):
    noise, time = torch.randn_like(latents), torch.randint(1000, (2,))
    loss = torch.nn.functional.mse_loss(model(latents + noise, time, text).sample, noise)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()

moved = (torch.nn.utils.parameters_to_vector(weights).detach() - start).norm()
print(f"result {loss.item():.6g} {moved.item():.6g}")
