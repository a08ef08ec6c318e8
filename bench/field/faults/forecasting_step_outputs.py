# /// script
# dependencies = ["lightning==2.6.6", "pandas==2.3.3", "scikit-base==0.12.6", "scikit-learn==1.9.1", "scipy==1.17.1"]
#
# [tool.field]
# batch = 2
# release = "pytorch-forecasting==1.4.0"
# fixed = "pytorch-forecasting==1.5.0"
# rule = "SG861"
# places = { "pytorch_forecasting/models/base/_base_model.py" = [717] }
# source = "https://github.com/sktime/pytorch-forecasting/commit/a88a404399538d45f23de01639e78d2947519d89"
# ///
"""Each training step appends its log to a list on the model, with the loss still attached to its graph. The list is
emptied only when the epoch ends."""

import lightning.pytorch as pl
import numpy as np
import pandas as pd
import torch
from pytorch_forecasting import DecoderMLP, TimeSeriesDataSet


class CountGraphs(pl.Callback):
    most = 0

    def on_train_batch_end(self, trainer, model, *_):
        self.most = max(self.most, sum(log["loss"].grad_fn is not None for log in model.training_step_outputs))


pl.seed_everything(0)
day = np.arange(104)
price = np.sin(day / 3)
table = pd.DataFrame({"day": day, "shop": "a", "price": price, "sales": 5 - 2 * price + 0.1 * np.random.randn(104)})
series = TimeSeriesDataSet(
    table, "day", "sales", ["shop"], max_encoder_length=6, max_prediction_length=3, time_varying_known_reals=["price"]
)

model = DecoderMLP.from_dataset(series, hidden_size=8, n_hidden_layers=1, learning_rate=0.02, optimizer="adam")
start = torch.nn.utils.parameters_to_vector(model.parameters()).detach()
graphs = CountGraphs()
trainer = pl.Trainer(
    max_epochs=1,
    accelerator="cpu",
    callbacks=[graphs],
    logger=False,
    enable_checkpointing=False,
    enable_progress_bar=False,
)
loader = series.to_dataloader(batch_size=8)
trainer.fit(model, loader, series.to_dataloader(train=False, batch_size=96))

moved = torch.nn.utils.parameters_to_vector(model.parameters()).detach() - start
print(f"result {graphs.most} {moved.norm():.6g}")
