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
"""Pretrains a ViT masked autoencoder in an Accelerate loop with bfloat16, accumulation and a restored checkpoint."""

import tempfile

import torch
from accelerate import Accelerator
from accelerate.utils import set_seed
from torch.utils.data import DataLoader
from transformers import ViTMAEConfig, ViTMAEForPreTraining, get_scheduler

set_seed(0)
images = torch.nn.functional.interpolate(torch.randn(96, 3, 2, 2), size=16, mode="bilinear")
config = ViTMAEConfig(
    image_size=16,
    patch_size=4,
    hidden_size=32,
    num_hidden_layers=2,
    num_attention_heads=4,
    intermediate_size=64,
    decoder_hidden_size=32,
    decoder_num_hidden_layers=1,
    decoder_num_attention_heads=4,
    decoder_intermediate_size=64,
)
model = ViTMAEForPreTraining(config)
optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3, betas=(0.9, 0.95), weight_decay=0.05)
scheduler = get_scheduler("cosine", optimizer, num_warmup_steps=2, num_training_steps=20)
accelerator = Accelerator(cpu=True, mixed_precision="bf16", gradient_accumulation_steps=2)
model, optimizer, scheduler, train, held_out = accelerator.prepare(
    model, optimizer, scheduler, DataLoader(images[:80], 8, shuffle=True), DataLoader(images[80:], 8)
)

best = float("inf")
with tempfile.TemporaryDirectory() as folder:
    for _ in range(4):
        model.train()
        for batch in train:
            with accelerator.accumulate(model):
                accelerator.backward(model(batch).loss)
                if accelerator.sync_gradients:
                    accelerator.clip_grad_norm_(model.parameters(), 1.0)
                optimizer.step()
                scheduler.step()
                optimizer.zero_grad()
        model.eval()
        with torch.no_grad():
            score = torch.stack([model(batch).loss for batch in held_out]).mean().item()
        if score < best:
            best = score
            accelerator.save_state(folder)
    accelerator.load_state(folder)

with torch.no_grad():
    print(f"result {best:.6g} {model(images[80:]).loss:.6g}")
