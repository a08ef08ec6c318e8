# /// script
# dependencies = ["lightning==2.6.6", "torchmetrics==1.9.0"]
#
# [tool.field]
# batch = 1
# ///
"""Trains a GAN on a ring of points with Lightning's manual optimization and two toggled optimizers."""

import lightning as L
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader


class GAN(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False
        self.generator = nn.Sequential(nn.Linear(4, 32), nn.LeakyReLU(0.2), nn.Linear(32, 2))
        self.discriminator = nn.Sequential(nn.Linear(2, 32), nn.LeakyReLU(0.2), nn.Linear(32, 1))

    def training_step(self, real, index):
        generator_optimizer, discriminator_optimizer = self.optimizers()

        self.toggle_optimizer(generator_optimizer)
        fake = self.generator(torch.randn(len(real), 4))
        generator_loss = F.softplus(-self.discriminator(fake)).mean()
        self.manual_backward(generator_loss)
        generator_optimizer.step()
        generator_optimizer.zero_grad()
        self.untoggle_optimizer(generator_optimizer)

        self.toggle_optimizer(discriminator_optimizer)
        loss = F.softplus(-self.discriminator(real)).mean() + F.softplus(self.discriminator(fake.detach())).mean()
        self.manual_backward(loss)
        discriminator_optimizer.step()
        discriminator_optimizer.zero_grad()
        self.untoggle_optimizer(discriminator_optimizer)
        self.log_dict({"generator": generator_loss, "discriminator": loss})

    def configure_optimizers(self):
        parts = self.generator, self.discriminator
        return [torch.optim.Adam(part.parameters(), lr=2e-3, betas=(0.5, 0.999)) for part in parts]


L.seed_everything(0)
points = 2 * F.normalize(torch.randn(288, 2), dim=1) + 0.05 * torch.randn(288, 2)
trainer = L.Trainer(
    accelerator="cpu", max_epochs=2, logger=False, enable_checkpointing=False, enable_progress_bar=False
)
trainer.fit(GAN(), DataLoader(points, batch_size=32, shuffle=True))
print(f"result {trainer.callback_metrics['generator']:.6g} {trainer.callback_metrics['discriminator']:.6g}")
