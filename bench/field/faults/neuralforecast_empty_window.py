# /// script
# dependencies = ["pandas==2.3.3", "pytorch-lightning==2.6.6"]
#
# [tool.field]
# batch = 3
# release = "neuralforecast==1.3.0"
# fixed = "neuralforecast==1.4.0"
# rule = "SG602"
# places = { "neuralforecast/common/_scalers.py" = [51, 52, 53] }
# source = "https://github.com/Nixtla/neuralforecast/commit/21f4da9956799954c95c3b63cc8d1eaaf506e9ac"
# ///
"""The scaler takes the mean of the observed values in each window. A short series has none before its forecast
period, so its mean is 0 / 0, and the NaN reaches every weight."""

import torch
from neuralforecast.common._scalers import TemporalNorm
from neuralforecast.losses.pytorch import MAE
from torch import nn

torch.manual_seed(0)
days = torch.arange(16)
first_day = torch.tensor([0, 0, 0, 2, 4, 7, 9, 13])  # the last product is launched within the forecast period
observed = (days >= first_day[:, None]).float()[..., None]
sales = (3 + torch.sin(days / 2 + 6 * torch.rand(8, 1)))[..., None] * observed
history = observed * (days < 12)[:, None]

scaler, criterion = TemporalNorm("standard", dim=1), MAE()
model = nn.Sequential(nn.Linear(12, 16), nn.Tanh(), nn.Linear(16, 4))
start = nn.utils.parameters_to_vector(model.parameters()).detach()
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

for _ in range(12):
    scaled = scaler.transform(sales, history)
    forecast = model((scaled * history)[:, :12, 0])
    loss = criterion(scaled[:, 12:, 0], forecast, mask=observed[:, 12:, 0])
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()

moved = nn.utils.parameters_to_vector(model.parameters()).detach() - start
print(f"result {loss.item():.6g} {moved.norm():.6g}")
