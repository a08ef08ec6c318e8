# /// script
# dependencies = []
#
# [tool.pair]
# commands = ["python train.py", "python train.py --batched"]
# ///
"""A policy gradient on sampled walks, with log-probabilities kept from the rollout or computed again at once."""

import argparse

import torch
from torch import nn
from torch.distributions import Categorical

parser = argparse.ArgumentParser()
parser.add_argument("--batched", action="store_true")
args = parser.parse_args()

torch.manual_seed(0)
moves = torch.tensor([[1.0, 0.0], [-1.0, 0.0], [0.0, 1.0], [0.0, -1.0]]) / 4
policy = nn.Sequential(nn.Linear(2, 32), nn.ReLU(), nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, 4))
optimizer = torch.optim.Adam(policy.parameters(), lr=0.01, eps=1e-5)
discounts = (0.9 ** (torch.arange(8) - torch.arange(8)[:, None])).triu()
for _ in range(50):
    state, rollout = torch.randn(32, 2), []
    for _ in range(8):
        with torch.set_grad_enabled(not args.batched):
            choice = Categorical(logits=policy(state))
        action = choice.sample()
        following = state + moves[action]
        rollout.append((state, action, choice.log_prob(action), state.norm(dim=1) - following.norm(dim=1)))
        state = following
    states, actions, log_probs, rewards = map(torch.stack, zip(*rollout, strict=True))
    if args.batched:
        log_probs = policy(states).log_softmax(-1).gather(-1, actions[..., None]).squeeze(-1)
        returns = discounts @ rewards
    else:
        returns = rewards.clone()
        for time in reversed(range(7)):
            returns[time] += 0.9 * returns[time + 1]
    loss = -(log_probs * (returns - returns.mean()) / (returns.std() + 1e-6)).mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
print(rewards.mean().item())
