# /// script
# dependencies = ["pytorch-ignite==0.5.5"]
#
# [tool.field]
# batch = 1
# ///
"""Trains a GRU to continue sine waves with Ignite's supervised trainer, its EMA handler and an evaluator."""

import torch
from ignite.engine import Events, create_supervised_evaluator, create_supervised_trainer
from ignite.handlers import CosineAnnealingScheduler, EMAHandler, TerminateOnNan
from ignite.metrics import Loss, MeanAbsoluteError
from ignite.utils import manual_seed
from torch import nn
from torch.utils.data import DataLoader, TensorDataset, random_split


class Forecaster(nn.Module):
    def __init__(self):
        super().__init__()
        self.gru = nn.GRU(1, 16, num_layers=2, dropout=0.1, batch_first=True)
        self.head = nn.Linear(16, 1)

    def forward(self, history):
        return self.head(self.gru(history)[0][:, -1])


manual_seed(0)
waves = torch.sin(0.4 * torch.arange(13) + 6.28 * torch.rand(240, 1)).unsqueeze(-1)
train, held_out = random_split(TensorDataset(waves[:, :-1], waves[:, -1]), [192, 48])
model, criterion = Forecaster(), nn.HuberLoss()
optimizer = torch.optim.Adam(model.parameters(), lr=2e-2)

trainer = create_supervised_trainer(model, optimizer, criterion, gradient_accumulation_steps=2)
trainer.add_event_handler(Events.ITERATION_STARTED, CosineAnnealingScheduler(optimizer, "lr", 2e-2, 2e-3, 48))
trainer.add_event_handler(Events.ITERATION_COMPLETED, TerminateOnNan())
ema = EMAHandler(model, momentum=0.2)
ema.attach(trainer, event=Events.ITERATION_COMPLETED(every=2))
evaluator = create_supervised_evaluator(ema.ema_model, {"loss": Loss(criterion), "error": MeanAbsoluteError()})


@trainer.on(Events.EPOCH_COMPLETED)
def validate():
    evaluator.run(DataLoader(held_out, batch_size=16))


trainer.run(DataLoader(train, batch_size=16, shuffle=True), max_epochs=4)
print(f"result {evaluator.state.metrics['loss']:.6g} {evaluator.state.metrics['error']:.6g}")
