# /// script
# dependencies = ["gym==0.26.2", "tqdm==4.70.2"]
#
# [tool.field]
# batch = 1
# release = "tianshou==0.2.1"
# fixed = "tianshou==0.2.2"
# rule = "SG202"
# places = { "tianshou/policy/sac.py" = [105, 108, 111, 116, 117, 121, 122] }
# source = "https://github.com/thu-ml/tianshou/commit/70290346eaf7aade89a60ff7cfb0f7d11d02d918"
# ///
"""SAC builds the actor's loss through both critics, steps the critics, and only then runs the actor's backward."""

import numpy as np
import torch
from tianshou.data import Batch
from tianshou.policy import SACPolicy
from torch import nn


class Actor(nn.Sequential):
    def forward(self, obs, state=None, info=None):
        out = super().forward(torch.as_tensor(obs))
        return (out[:, :1], out[:, 1:].exp()), state


class Critic(nn.Sequential):
    def forward(self, obs, act):
        return super().forward(torch.cat([torch.as_tensor(obs), act], 1))


torch.manual_seed(0)
rng = np.random.default_rng(0)
actor = Actor(nn.Linear(3, 16), nn.Tanh(), nn.Linear(16, 2))
critics = [Critic(nn.Linear(4, 16), nn.Tanh(), nn.Linear(16, 1)) for _ in range(2)]
start = nn.utils.parameters_to_vector(actor.parameters()).detach()
parts = [part for net in (actor, *critics) for part in (net, torch.optim.SGD(net.parameters(), lr=0.05))]
policy = SACPolicy(*parts, action_range=(-1.0, 1.0))

for _ in range(12):
    obs = rng.normal(size=(32, 3)).astype("float32")
    act = rng.uniform(-1, 1, size=(32, 1)).astype("float32")
    obs_next = obs + 0.5 * act
    reward = -np.abs(obs_next[:, 0])
    losses = policy.learn(Batch(obs=obs, act=act, rew=reward, done=reward < -2, obs_next=obs_next, info={}))

moved = nn.utils.parameters_to_vector(actor.parameters()).detach() - start
print(f"result {losses['loss/actor']:.6g} {losses['loss/critic1']:.6g} {moved.norm():.6g}")
