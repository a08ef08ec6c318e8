"""An LSTM that carries its state from one piece of a long sequence to the next, with its graph."""

import torch
from torch import nn

device = "cuda" if torch.cuda.is_available() else "cpu"

torch.manual_seed(0)
lstm = nn.LSTM(32, 128, num_layers=2, dropout=0.1).to(device)
predict = nn.Linear(128, 32).to(device)
optimizer = torch.optim.Adam([*lstm.parameters(), *predict.parameters()])
state = (torch.zeros(2, 16, 128, device=device), torch.zeros(2, 16, 128, device=device))
for piece in torch.randn(8, 21, 16, 32, device=device):
    hidden, state = lstm(piece[:-1], state)
    loss = nn.functional.mse_loss(predict(hidden), piece[1:])
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
print(loss.item())
