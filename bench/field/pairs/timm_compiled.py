# /// script
# dependencies = ["timm==1.1.0", "torchvision==0.28.0"]
#
# [tool.pair]
# commands = ["python train.py"]
# without = "compile"
# ///
"""A small ResNet of timm's, with its loss and its optimizer factory, compiled by inductor."""

import torch

# PyPI's torchvision cannot load its operators beside a CPU build of torch, and its import fails without these two.
if torch.version.cuda is None:
    for name in ("nms", "qnms"):
        torch.library.define(f"torchvision::{name}", "(Tensor dets, Tensor scores, float iou_threshold) -> Tensor")

import timm  # noqa: E402
from timm.loss import LabelSmoothingCrossEntropy  # noqa: E402
from timm.optim import create_optimizer_v2  # noqa: E402

torch.manual_seed(0)
labels = torch.randint(5, (12, 16))
images = torch.randn(5, 3, 64, 64)[labels] + torch.randn(12, 16, 3, 64, 64)
model = timm.create_model("test_resnet", num_classes=5)
optimizer = create_optimizer_v2(model, "sgd", lr=0.02, momentum=0.9, weight_decay=1e-4)
criterion = LabelSmoothingCrossEntropy(0.1)
compiled = torch.compile(model)
for x, y in zip(images, labels, strict=True):
    loss = criterion(compiled(x), y)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
print(loss.item())
