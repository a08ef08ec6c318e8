# /// script
# dependencies = []
#
# [tool.pair]
# commands = ["python train.py", "python train.py --unroll"]
# ///
"""A character model with a state carried between batches, by nn.LSTM or by a loop over an LSTMCell."""

import argparse

import torch
import torch.nn.functional as F
from torch import nn

parser = argparse.ArgumentParser()
parser.add_argument("--unroll", action="store_true")
args = parser.parse_args()


class Unrolled(nn.Module):
    def __init__(self, lstm):
        super().__init__()
        self.cell = nn.LSTMCell(lstm.input_size, lstm.hidden_size)
        self.cell.load_state_dict({name.removesuffix("_l0"): value for name, value in lstm.state_dict().items()})

    def forward(self, inputs, state):
        hidden, memory = state[0][0], state[1][0]
        outputs = []
        for x in inputs:
            hidden, memory = self.cell(x, (hidden, memory))
            outputs.append(hidden)
        return torch.stack(outputs), (hidden[None], memory[None])


torch.manual_seed(0)
text = torch.randint(1, 3, (241, 8)).cumsum(0) % 26
embed, recurrent, head = nn.Embedding(26, 16), nn.LSTM(16, 32), nn.Linear(32, 26)
if args.unroll:
    recurrent = Unrolled(recurrent)
model = nn.ModuleList([embed, recurrent, head])
optimizer = torch.optim.SGD(model.parameters(), lr=2.0)
state = (torch.zeros(1, 8, 32), torch.zeros(1, 8, 32))
for x, y in zip(text[:-1].split(12), text[1:].split(12), strict=True):
    outputs, state = recurrent(embed(x), tuple(part.detach() for part in state))
    loss = F.cross_entropy(head(outputs).flatten(0, 1), y.flatten())
    model.zero_grad()
    loss.backward()
    nn.utils.clip_grad_norm_(model.parameters(), 0.25)
    optimizer.step()
print(loss.item())
