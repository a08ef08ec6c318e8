# /// script
# dependencies = [
#   "numpy==1.23.5", "pandas==1.5.3", "scikit-learn==1.3.2", "scipy==1.11.4", "tqdm==4.67.1", "xarray==2023.1.0",
# ]
#
# [tool.field]
# batch = 4
# release = "darts==0.14.0"
# fixed = "darts==0.15.0"
# rule = "SG101"
# places = { "darts/models/forecasting/tcn_model.py" = [108] }
# source = "https://github.com/unit8co/darts/commit/6604c3cd1c5830541b59cfc7e9ba4612ef2275c3"
# ///
"""A residual block of the TCN adds its input in place. Without dropout, that overwrites the output of a ReLU."""

import sys
from unittest.mock import MagicMock

import numpy as np
import pandas as pd
from torch.nn.utils import parameters_to_vector

# darts imports these for its other models, calendars, plots and logs, and none is used here.
UNUSED = """filterpy.kalman holidays lightgbm matplotlib matplotlib.pyplot pmdarima prophet statsmodels
statsmodels.tsa statsmodels.tsa.api statsmodels.tsa.arima.model statsmodels.tsa.holtwinters statsmodels.tsa.seasonal
statsmodels.tsa.stattools torch.utils.tensorboard"""
sys.modules.update((name, MagicMock()) for name in UNUSED.split())
pd._typing.FilePathOrBuffer = str  # darts annotates with this alias, which pandas has dropped

from darts import TimeSeries  # noqa: E402
from darts.models import TCNModel  # noqa: E402

day = np.arange(80)
series = TimeSeries.from_values(np.sin(day / 3) + 0.3 * np.cos(day / 7))
model = TCNModel(
    input_chunk_length=12,
    output_chunk_length=1,
    num_filters=4,
    num_layers=2,
    dropout=0.0,
    batch_size=16,
    n_epochs=3,
    optimizer_kwargs={"lr": 0.01},
    random_state=0,
)
model.fit(series)

forecast = model.predict(1).values().item()
print(f"result {forecast:.6g} {parameters_to_vector(model.model.parameters()).norm().item():.6g}")
