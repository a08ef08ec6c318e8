# /// script
# dependencies = ["lightning==2.6.6", "torchmetrics==1.9.0"]
#
# [tool.field]
# batch = 1
# ///
"""Trains a convolutional classifier with Lightning, with accumulation, clipping and a one-cycle schedule."""

import tempfile

import lightning as L
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn
from torch.utils.data import DataLoader, TensorDataset, random_split
from torchmetrics.classification import MulticlassAccuracy


class Classifier(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(
            nn.Conv2d(1, 8, 3, bias=False),
            nn.BatchNorm2d(8),
            nn.ReLU(),
            nn.MaxPool2d(2),
            nn.Flatten(),
            nn.Dropout(0.1),
            nn.Linear(72, 4),
        )
        self.accuracy = MulticlassAccuracy(4)

    def training_step(self, batch, index):
        loss = nn.functional.cross_entropy(self.net(batch[0]), batch[1], label_smoothing=0.1)
        self.log("train_loss", loss, on_epoch=True)
        return loss

    def validation_step(self, batch, index):
        logits = self.net(batch[0])
        self.accuracy(logits, batch[1])
        self.log_dict({"val_loss": nn.functional.cross_entropy(logits, batch[1]), "val_accuracy": self.accuracy})

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), lr=0.05, momentum=0.9, weight_decay=5e-4)
        scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.05, self.trainer.estimated_stepping_batches)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}


L.seed_everything(0)
labels = torch.randint(4, (240,))
images = torch.randn(4, 1, 8, 8)[labels] + torch.randn(240, 1, 8, 8)
train, held_out = random_split(TensorDataset(images, labels), [192, 48])
with tempfile.TemporaryDirectory() as folder:
    trainer = L.Trainer(
        accelerator="cpu",
        max_epochs=4,
        accumulate_grad_batches=2,
        gradient_clip_val=1.0,
        logger=False,
        enable_progress_bar=False,
        callbacks=[ModelCheckpoint(folder, monitor="val_loss")],
    )
    trainer.fit(Classifier(), DataLoader(train, 16, shuffle=True), DataLoader(held_out, 16))
    (scores,) = trainer.validate(dataloaders=DataLoader(held_out, 16), ckpt_path="best", verbose=False)
print(f"result {scores['val_loss']:.6g} {scores['val_accuracy']:.6g}")
