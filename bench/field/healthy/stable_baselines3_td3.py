# /// script
# dependencies = ["sb3-contrib==2.9.2", "stable-baselines3==2.9.2"]
#
# [tool.field]
# batch = 2
# ///
"""Trains a TD3 agent on Pendulum, with twin critics, target networks and delayed updates of the actor."""

import gymnasium as gym
import numpy as np
import torch
from stable_baselines3 import TD3
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.noise import NormalActionNoise

agent = TD3(
    "MlpPolicy",
    "Pendulum-v1",
    buffer_size=1000,
    learning_starts=100,
    batch_size=32,
    train_freq=4,
    action_noise=NormalActionNoise(np.zeros(1), 0.1 * np.ones(1)),
    policy_kwargs={"net_arch": [32, 32]},
    seed=0,
    device="cpu",
)
agent.learn(total_timesteps=196)

env = Monitor(gym.make("Pendulum-v1", max_episode_steps=50))
observation, _ = env.reset(seed=1)
reward, _ = evaluate_policy(agent, env, n_eval_episodes=1)
with torch.no_grad():
    state, _ = agent.policy.obs_to_tensor(observation)
    value = agent.critic.q1_forward(state, agent.actor(state)).item()
print(f"result {reward:.6g} {value:.6g}")
