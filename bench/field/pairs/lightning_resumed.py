# /// script
# dependencies = ["lightning==2.6.6", "torchmetrics==1.9.0"]
#
# [tool.pair]
# commands = ["python train.py", "python train.py --resume halfway.ckpt"]
# before = "python train.py --epochs 2 --save halfway.ckpt"
# ///
"""A convolutional classifier under Lightning, unbroken or resumed from the checkpoint of its second epoch.

Lightning's checkpoint holds no random state, so the order of the data is fixed and there is no dropout.
"""

import argparse

import lightning as L
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

parser = argparse.ArgumentParser()
parser.add_argument("--epochs", type=int, default=4)
parser.add_argument("--save")
parser.add_argument("--resume")
args = parser.parse_args()


class Classifier(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.features = nn.Sequential(nn.Conv2d(1, 8, 3, bias=False), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(2))
        self.head = nn.Linear(72, 4)

    def training_step(self, batch, index):
        return F.cross_entropy(self.head(self.features(batch[0]).flatten(1)), batch[1])

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters())
        scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.01, total_steps=24)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}


L.seed_everything(0)
labels = torch.randint(4, (192,))
images = torch.randn(4, 1, 8, 8)[labels] + torch.randn(192, 1, 8, 8)
trainer = L.Trainer(
    accelerator="cpu",
    max_epochs=args.epochs,
    accumulate_grad_batches=2,
    gradient_clip_val=1.0,
    logger=False,
    enable_checkpointing=False,
    enable_progress_bar=False,
)
trainer.fit(Classifier(), DataLoader(TensorDataset(images, labels), 16), ckpt_path=args.resume)
if args.save:
    trainer.save_checkpoint(args.save)
