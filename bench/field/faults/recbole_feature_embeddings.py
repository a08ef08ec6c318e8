# /// script
# dependencies = [
#     "colorama==0.4.6",
#     "colorlog==4.7.2",
#     "pandas==2.3.3",
#     "scikit-learn==1.9.1",
#     "scipy==1.17.1",
#     "tensorboard==2.20.0",
#     "tqdm==4.70.2",
# ]
#
# [tool.field]
# batch = 3
# release = "recbole==1.0.0"
# fixed = "recbole==1.0.1"
# rule = "SG701"
# places = { "recbole/model/layers.py" = [560, 561, 562, 605, 609, 613] }
# source = "https://github.com/RUCAIBox/RecBole/commit/b123957bff232b1314513e35846bc0856107e711"
# ///
"""The sequential models keep the embedding tables of the item features in plain dictionaries, so the model neither
initializes them nor lists them among its parameters, and they never learn."""

import tempfile
from pathlib import Path

import numpy as np
import torch

np.float, np.long = float, np.int64  # removed in numpy 1.24

from recbole.config import Config  # noqa: E402
from recbole.data import create_dataset, data_preparation  # noqa: E402
from recbole.model.sequential_recommender import GRU4RecF  # noqa: E402
from recbole.utils import init_seed  # noqa: E402

init_seed(0, True)
with tempfile.TemporaryDirectory() as temporary:
    folder = Path(temporary, "shop")
    folder.mkdir()
    visits = [f"{user}\t{(user + 2 * day) % 15}\t{day}" for user in range(12) for day in range(8)]
    (folder / "shop.inter").write_text("\n".join(["user_id:token\titem_id:token\ttimestamp:float", *visits]))
    brands = [f"{item}\tbrand{item % 4}" for item in range(15)]
    (folder / "shop.item").write_text("\n".join(["item_id:token\tbrand:token", *brands]))
    settings = {
        "data_path": temporary,
        "load_col": {"inter": ["user_id", "item_id", "timestamp"], "item": ["item_id", "brand"]},
        "selected_features": ["brand"],
        "MAX_ITEM_LIST_LENGTH": 5,
        "embedding_size": 8,
        "hidden_size": 8,
        "dropout_prob": 0.0,
        "neg_sampling": None,
        "train_batch_size": 20,
        "use_gpu": False,
    }
    config = Config(model="GRU4RecF", dataset="shop", config_dict=settings)
    batches, _, _ = data_preparation(config, create_dataset(config))

model = GRU4RecF(config, batches.dataset)
table = model.feature_embed_layer.token_embedding_table["item"].embedding.weight
start = table.detach().clone()
optimizer = torch.optim.SGD(model.parameters(), lr=1.0)

for _ in range(4):
    for batch in batches:
        loss = model.calculate_loss(batch)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()

print(f"result {loss.item():.6g} {(table - start).norm().item():.6g}")
