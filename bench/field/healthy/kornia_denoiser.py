# /// script
# dependencies = ["kornia==0.10.0"]
#
# [tool.field]
# batch = 2
# ///
"""Trains a residual image denoiser with Kornia's augmentations and its SSIM and Charbonnier losses."""

import kornia
import kornia.augmentation as K
import torch
from torch import nn
from torch.utils.data import DataLoader

torch.manual_seed(0)
images = nn.functional.interpolate(torch.rand(80, 3, 4, 4), size=16, mode="bilinear")
augment = K.AugmentationSequential(
    K.RandomHorizontalFlip(), K.RandomAffine(15.0, padding_mode="reflection"), K.ColorJiggle(0.1, 0.1, 0.1, 0.02)
)
corrupt = K.RandomGaussianNoise(std=0.1, p=1.0)
model = nn.Sequential(nn.Conv2d(3, 12, 3, padding=1), nn.PReLU(), nn.Conv2d(12, 3, 3, padding=1))
ssim = kornia.losses.SSIMLoss(window_size=5)
charbonnier = kornia.losses.CharbonnierLoss(reduction="mean")
optimizer = torch.optim.Adam(model.parameters(), lr=5e-3)

for _ in range(3):
    for batch in DataLoader(images[:64], batch_size=8, shuffle=True):
        clean = augment(batch)
        noisy = corrupt(clean)
        restored = noisy - model(noisy)
        loss = charbonnier(restored, clean) + 0.5 * ssim(restored, clean)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()

with torch.no_grad():
    noisy = corrupt(images[64:])
    print(f"result {kornia.metrics.psnr(noisy - model(noisy), images[64:], 1.0):.6g}")
