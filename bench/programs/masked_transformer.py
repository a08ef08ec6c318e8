"""A Transformer in mixed precision, with attention masks of a width that needs padding, and one fault."""

import torch
from torch import nn

device = "cuda" if torch.cuda.is_available() else "cpu"
WIDTH, LENGTH, WORDS = 128, 61, 500


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(WORDS, WIDTH)
        self.blocks = nn.ModuleList(nn.TransformerEncoderLayer(WIDTH, 4, 4 * WIDTH, batch_first=True) for _ in range(3))
        self.predict = nn.Linear(WIDTH, WORDS)
        self.register_buffer("future", torch.ones(LENGTH, LENGTH, dtype=torch.bool).triu(1))

    def forward(self, tokens, padding):
        hidden = self.embed(tokens)
        for block in self.blocks:
            hidden = block(hidden, self.future, padding)
        hidden = hidden.tanh()
        hidden *= 2
        return self.predict(hidden)


torch.manual_seed(0)
torch.set_float32_matmul_precision("high")
torch.backends.cudnn.benchmark = True
model = Gated().to(device)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3, fused=True)
scaler = torch.amp.GradScaler(device)
for tokens in torch.randint(WORDS, (10, 4, LENGTH + 1), device=device):
    padding = torch.arange(LENGTH, device=device) > torch.randint(30, LENGTH, (4, 1), device=device)
    with torch.autocast(device, torch.float16):
        logits = model(tokens[:, :-1], padding)
        loss = nn.functional.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten())
    optimizer.zero_grad()
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    scaler.update()
print(loss.item())
