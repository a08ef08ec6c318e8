# /// script
# dependencies = ["vector-quantize-pytorch==1.34.5"]
#
# [tool.field]
# batch = 1
# ///
"""Trains a convolutional waveform codec around a residual vector quantizer with moving-average codebooks."""

import torch
from torch import nn
from torch.utils.data import DataLoader
from vector_quantize_pytorch import ResidualVQ


class Codec(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = nn.Sequential(nn.Conv1d(1, 16, 4, 2, 1), nn.ELU(), nn.Conv1d(16, 8, 4, 2, 1))
        self.quantizer = ResidualVQ(
            dim=8, num_quantizers=2, codebook_size=16, kmeans_init=True, kmeans_iters=4, dead_code_threshold_ratio=0.1
        )
        self.decoder = nn.Sequential(nn.ConvTranspose1d(8, 16, 4, 2, 1), nn.ELU(), nn.ConvTranspose1d(16, 1, 4, 2, 1))

    def forward(self, wave):
        quantized, codes, commitment = self.quantizer(self.encoder(wave).transpose(1, 2))
        return self.decoder(quantized.transpose(1, 2)), codes, commitment.sum()


torch.manual_seed(0)
waves = torch.sin((0.2 + 0.4 * torch.rand(160, 1, 1)) * torch.arange(32) + 6.28 * torch.rand(160, 1, 1))
model = Codec()
optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
for _ in range(3):
    for batch in DataLoader(waves[:128], batch_size=16, shuffle=True):
        decoded, _, commitment = model(batch)
        (nn.functional.mse_loss(decoded, batch) + 0.25 * commitment).backward()
        optimizer.step()
        optimizer.zero_grad()

model.eval()
with torch.no_grad():
    decoded, codes, _ = model(waves[128:])
print(f"result {nn.functional.mse_loss(decoded, waves[128:]):.6g} {codes.unique().numel():.6g}")
