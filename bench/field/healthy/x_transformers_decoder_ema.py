# /// script
# dependencies = ["ema-pytorch==0.8.3", "x-transformers==2.35.32"]
#
# [tool.field]
# batch = 2
# ///
"""Trains an autoregressive decoder with rotary positions on repeating sequences, and evaluates its moving average."""

import torch
from ema_pytorch import EMA
from x_transformers import AutoregressiveWrapper, Decoder, TransformerWrapper


def sequences(count):
    return torch.randint(16, (count, 4)).repeat(1, 4)


torch.manual_seed(0)
layers = Decoder(
    dim=32, depth=2, heads=2, attn_dim_head=32, rotary_pos_emb=True, rotary_emb_dim=32, ff_glu=True, use_rmsnorm=True
)
model = AutoregressiveWrapper(TransformerWrapper(num_tokens=16, max_seq_len=16, attn_layers=layers))
ema = EMA(model, beta=0.9, update_after_step=4, update_every=2)
optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)

for _ in range(24):
    for _ in range(2):
        (model(sequences(8)) / 2).backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
    optimizer.step()
    optimizer.zero_grad()
    ema.update()

model.eval()
ema.eval()
with torch.no_grad():
    held_out = sequences(32)
    print(f"result {model(held_out):.6g} {ema(held_out):.6g}")
