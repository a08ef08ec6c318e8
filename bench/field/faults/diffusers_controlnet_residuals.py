# /// script
# dependencies = ["huggingface-hub==0.16.4", "importlib-metadata==8.7.0", "pillow==11.3.0", "regex==2024.11.6"]
#
# [tool.field]
# batch = 2
# release = "diffusers==0.14.0"
# fixed = "diffusers==0.15.0"
# rule = "SG101"
# places = { "diffusers/models/unet_2d_condition.py" = [600, 616] }
# source = "https://github.com/huggingface/diffusers/commit/e2d9a9bea071d4826a231c0a933351949a837958"
# ///
"""The UNet adds a ControlNet's residuals in place to skip activations that its own layers have saved for backward."""

import torch
from diffusers import ControlNetModel, UNet2DConditionModel

torch.manual_seed(0)
shape = {
    "block_out_channels": (8, 16),
    "layers_per_block": 1,
    "down_block_types": ("CrossAttnDownBlock2D", "DownBlock2D"),
    "cross_attention_dim": 8,
    "attention_head_dim": 2,
    "norm_num_groups": 4,
}
unet = UNet2DConditionModel(up_block_types=("UpBlock2D", "CrossAttnUpBlock2D"), **shape)
control = ControlNetModel(conditioning_embedding_out_channels=(4, 8), **shape)
torch.manual_seed(1)  # stands in for a checkpoint, since releases build the layers in different orders
for _, weight in sorted([*unet.named_parameters("unet"), *control.named_parameters("control")]):
    torch.nn.init.normal_(weight, std=0.2)
latents, edges, text = torch.randn(2, 4, 8, 8), torch.rand(2, 3, 16, 16), torch.randn(2, 5, 8)
weights = [*unet.parameters(), *control.parameters()]
start = torch.nn.utils.parameters_to_vector(weights).detach()
optimizer = torch.optim.SGD(weights, lr=0.05)

for _ in range(6):
    noise, time = torch.randn_like(latents), torch.randint(1000, (2,))
    noisy = latents + noise
    down, middle = control(noisy, time, text, edges, return_dict=False)
    out = unet(noisy, time, text, down_block_additional_residuals=down, mid_block_additional_residual=middle)
    loss = torch.nn.functional.mse_loss(out.sample, noise)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()

moved = (torch.nn.utils.parameters_to_vector(weights).detach() - start).norm()
print(f"result {loss.item():.6g} {moved.item():.6g}")
