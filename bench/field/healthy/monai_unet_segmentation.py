# /// script
# dependencies = ["monai==1.6.2"]
#
# [tool.field]
# batch = 1
# ///
"""Trains MONAI's UNet to segment synthetic discs with a Dice and cross-entropy loss on augmented crops."""

import numpy as np
import torch
from monai.data import DataLoader, Dataset, create_test_image_2d
from monai.inferers import sliding_window_inference
from monai.losses import DiceCELoss
from monai.networks.nets import UNet
from monai.transforms import Compose, EnsureChannelFirstd, RandFlipd, RandSpatialCropd, ScaleIntensityd
from monai.utils import set_determinism

set_determinism(0)
state = np.random.RandomState(0)
keys = ["image", "label"]
pairs = [create_test_image_2d(32, 32, 4, 8, 3, 0.3, num_seg_classes=1, random_state=state) for _ in range(28)]
cases = [dict(zip(keys, pair, strict=True)) for pair in pairs]
prepare = [EnsureChannelFirstd(keys, channel_dim="no_channel"), ScaleIntensityd("image")]
augment = [RandSpatialCropd(keys, (16, 16)), RandFlipd(keys, prob=0.5, spatial_axis=0)]
loader = DataLoader(Dataset(cases[:24], Compose(prepare + augment)), batch_size=4, shuffle=True)
held_out = next(iter(DataLoader(Dataset(cases[24:], Compose(prepare)), batch_size=4)))

model = UNet(spatial_dims=2, in_channels=1, out_channels=2, channels=(4, 8, 16), strides=(2, 2), num_res_units=1)
criterion = DiceCELoss(to_onehot_y=True, softmax=True)
optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)

for _ in range(3):
    model.train()
    for batch in loader:
        optimizer.zero_grad()
        criterion(model(batch["image"]), batch["label"]).backward()
        optimizer.step()
    model.eval()
    with torch.no_grad():
        logits = sliding_window_inference(held_out["image"], (16, 16), 8, model)
        score = criterion(logits, held_out["label"]).item()
print(f"result {score:.6g}")
