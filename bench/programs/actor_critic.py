"""A soft actor-critic on a pendulum. It acts for some steps before it learns, and then meets two faults."""

import math
import random
import sys

import numpy as np
import torch
from torch import nn

warm_up, updates = map(int, sys.argv[1:])


class Pendulum:
    def reset(self):
        self.angle, self.speed, self.time = random.uniform(-math.pi, math.pi), random.uniform(-1, 1), 0
        return self.observe()

    def observe(self):
        return np.array([math.cos(self.angle), math.sin(self.angle), self.speed], dtype=np.float32)

    def step(self, action):
        torque = 2 * float(np.clip(action, -1, 1)[0])
        reward = -(math.remainder(self.angle, math.tau) ** 2 + 0.1 * self.speed**2 + 0.001 * torque**2)
        self.speed = float(np.clip(self.speed + 0.05 * (15 * math.sin(self.angle) + 3 * torque), -8, 8))
        self.angle += 0.05 * self.speed
        self.time += 1
        return self.observe(), reward, self.time == 200


def mlp(inputs, outputs):
    return nn.Sequential(nn.Linear(inputs, 256), nn.ReLU(), nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, outputs))


def policy(states):
    mean, log_std = actor(states).chunk(2, -1)
    normal = torch.distributions.Normal(mean, log_std.clamp(-5, 2).exp())
    drawn = normal.rsample()
    actions = drawn.tanh()
    return actions, normal.log_prob(drawn) - torch.log(1 - actions.square() + 1e-6)


def update():
    batch = random.sample(memory, 64)
    states, actions, rewards, next_states = map(torch.as_tensor, map(np.stack, zip(*batch, strict=True)))
    alpha = log_alpha.exp().detach()
    with torch.no_grad():
        next_actions, next_log_probs = policy(next_states)
        targets = rewards + 0.99 * (critic(torch.cat([next_states, next_actions], -1)) - alpha * next_log_probs)
    critic_loss = (critic(torch.cat([states, actions], -1)) - targets).square().mean()
    new_actions, log_probs = policy(states)
    actor_loss = (alpha * log_probs - critic(torch.cat([states, new_actions], -1))).mean()

    critic_optimizer.zero_grad()
    critic_loss.backward()
    critic_optimizer.step()
    actor_optimizer.zero_grad()
    actor_loss.backward()
    actor_optimizer.step()
    alpha_loss = -(log_alpha * (log_probs - 1)).mean()
    alpha_optimizer.zero_grad()
    alpha_loss.backward()
    alpha_optimizer.step()


random.seed(0)
torch.manual_seed(0)
actor, critic, log_alpha = mlp(3, 2), mlp(4, 1), torch.zeros(1, requires_grad=True)
actor_optimizer = torch.optim.Adam(actor.parameters(), 3e-4)
critic_optimizer = torch.optim.Adam(critic.parameters(), 3e-4)
alpha_optimizer = torch.optim.Adam([log_alpha], 3e-4)
pendulum, memory = Pendulum(), []
state = pendulum.reset()
for step in range(warm_up + updates):
    with torch.no_grad():
        action = policy(torch.as_tensor(state))[0].numpy()
    next_state, reward, is_done = pendulum.step(action)
    memory.append((state, action, np.float32([reward]), next_state))
    state = pendulum.reset() if is_done else next_state
    if step >= warm_up:
        update()
print(log_alpha.item())
