# /// script
# dependencies = ["sb3-contrib==2.9.2", "stable-baselines3==2.9.2"]
#
# [tool.field]
# batch = 1
# ///
"""Trains a PPO agent on CartPole with two environments, normalized observations and a decaying learning rate."""

import torch
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import VecNormalize

env = VecNormalize(make_vec_env("CartPole-v1", n_envs=2, seed=0))
agent = PPO(
    "MlpPolicy",
    env,
    learning_rate=lambda remaining: 2e-4 + 8e-4 * remaining,
    n_steps=32,
    batch_size=32,
    n_epochs=4,
    ent_coef=0.01,
    policy_kwargs={"net_arch": [32, 32]},
    seed=0,
    device="cpu",
)
agent.learn(total_timesteps=256)

env.training = False
env.norm_reward = False
reward, _ = evaluate_policy(agent, env, n_eval_episodes=2)
with torch.no_grad():
    observations, _ = agent.policy.obs_to_tensor(env.reset())
    value = agent.policy.predict_values(observations).mean()
print(f"result {reward:.6g} {value:.6g}")
