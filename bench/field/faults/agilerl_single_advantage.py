# /// script
# dependencies = ["dill==0.4.1"]
#
# [tool.field]
# batch = 3
# release = "agilerl==1.0.10"
# fixed = "agilerl==1.0.11"
# rule = "SG602"
# places = { "agilerl/algorithms/ppo.py" = [578, 579, 595, 596] }
# source = "https://github.com/AgileRL/AgileRL/commit/1072cf91f95e4a91064b9e8206a70988eb478220"
# ///
"""PPO divides the advantages of each minibatch by their standard deviation, which is NaN when the rollout leaves one
sample for the last minibatch.
"""

import sys
from unittest.mock import MagicMock

import numpy as np
import torch
from torch.nn.utils import parameters_to_vector

# agilerl imports these for distributed training, which is not used here.
sys.modules.update((name, MagicMock()) for name in ("accelerate", "accelerate.optimizer"))

from agilerl.algorithms.ppo import PPO  # noqa: E402

torch.manual_seed(0)
np.random.seed(0)
config = {"arch": "mlp", "hidden_size": [16]}
agent = PPO((3,), 2, one_hot=False, discrete_actions=True, net_config=config, batch_size=16, lr=0.01, update_epochs=2)
start = parameters_to_vector(agent.actor.parameters()).detach()

for _ in range(3):
    states = np.random.randn(34, 1, 3).astype(np.float32)
    rollout = []
    for state in states[:-1]:
        action, log_prob, _, value = agent.get_action(state)
        reward = (action == (state[:, 0] > 0)).astype(np.float32)
        rollout.append((state, action, log_prob, reward, np.ones(1), value))
    loss = agent.learn((*map(np.stack, zip(*rollout, strict=True)), states[-1]))

moved = (parameters_to_vector(agent.actor.parameters()) - start).norm()
print(f"result {loss:.6g} {moved.item():.6g}")
